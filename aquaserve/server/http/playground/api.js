// Talks to the server, and asks for its key when it wants one. The scripts are joined into one module.

const $ = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");

// The only way that text enters the page: as text nodes, never as markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A proxy may serve the page at /prefix as well as at /prefix/.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
let key = ""; // kept nowhere else, since other applications may share the origin

function askForKey(signal) {
  $("why").textContent = key ? "The server refused that key." : "This server needs its API key.";
  $("unlock").hidden = false;
  $("key").focus();
  return new Promise((resolve, reject) => {
    $("unlock").addEventListener("submit", resolve, { once: true });
    signal?.addEventListener("abort", () => reject(signal.reason));
  });
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes, and fetch takes one character for each.
  key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim()));
  $("unlock").reset();
  $("unlock").hidden = true;
  $("message").focus();
});

async function request(path, { body, signal } = {}) {
  for (;;) {
    const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) };
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal, cache: "no-store" };
    const response = await fetch(BASE + path, options).catch(() => {
      throw new Error("The server can't be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401 || !path.startsWith("v1/")) {
      const found = await response.json().catch(() => null);
      const message = found?.error?.message ?? `The server answered with status ${response.status}.`;
      throw Object.assign(new Error(message), { code: found?.error?.code });
    }
    await askForKey(signal);
  }
}

// The chunks of a stream of server-sent events. It throws unless the stream ends as it should.
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (rest + value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw Object.assign(new Error(chunk.error.message), { code: chunk.error.code });
      yield chunk;
    }
  }
}
