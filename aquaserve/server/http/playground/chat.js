// The conversation.

let messages = [];
let running = null; // the AbortController of the answer that is being written

async function findModel(signal) {
  const { data } = await (await request("v1/models", { signal })).json();
  return ($("model").textContent = data[0].id);
}

// Follows the text as it grows, unless the reader has scrolled up. Once a frame, since measuring costs a layout.
let scrolledTo = 0;
let following = false;
function follow() {
  if (following) return;
  following = true;
  requestAnimationFrame(() => {
    following = false;
    if ($("log").scrollTop < scrolledTo - 40) return;
    scrollToEnd();
  });
}

function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
  scrolledTo = $("log").scrollTop;
}

function describe(usage, finish, firstToken) {
  const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
  return [
    `${usage.completion_tokens.toLocaleString("en")} tokens${finish === "length" ? ", cut off at the limit" : ""}`,
    `first after ${(firstToken / 1000).toFixed(2)} s`,
    `${cached.toLocaleString("en")} of ${usage.prompt_tokens.toLocaleString("en")} prompt tokens were cached`,
  ].join(" · ");
}

async function send(content) {
  const [reasoning, answer] = [new Text(), new Text()];
  const thoughts = element("details", "", element("summary", "", "Reasoning"), element("p", "reasoning", reasoning));
  const reply = element("article", "assistant", element("p", "answer", answer));
  const [earlier, question] = [messages, { role: "user", content }];
  const { signal } = (running = new AbortController());
  reply.setAttribute("aria-busy", "true"); // so that a screen reader waits for the whole answer
  $("log").append(element("article", "user", content), reply);
  $("send").textContent = "Stop";
  scrollToEnd();
  try {
    const model = await findModel(signal); // each time, since the server may have been restarted with another
    const body = { model, messages: [...earlier, question], stream: true, stream_options: { include_usage: true } };
    if ($("temperature").value) body.temperature = $("temperature").valueAsNumber; // otherwise the model's own
    const start = performance.now();
    let firstToken, finish;
    for await (const { choices, usage } of chunks(await request("v1/chat/completions", { body, signal }))) {
      firstToken ??= performance.now() - start;
      finish ??= choices[0]?.finish_reason;
      const delta = choices[0]?.delta ?? {};
      reasoning.appendData(delta.reasoning ?? delta.reasoning_content ?? "");
      answer.appendData(delta.content ?? "");
      if (reasoning.length && !thoughts.parentNode) reply.prepend(Object.assign(thoughts, { open: true }));
      if (usage) reply.append(element("p", "note", describe(usage, finish, firstToken)));
      follow();
    }
  } catch (error) {
    reply.append(signal.aborted ? element("p", "note", "Stopped.") : element("p", "error", error.message));
    if (!signal.aborted && !answer.length) $("message").value ||= content; // to mend it, or to try again
  }
  // Many templates insist that roles alternate, so a question without an answer is left out.
  if (answer.length) earlier.push(question, { role: "assistant", content: answer.data });
  reply.removeAttribute("aria-busy");
  $("send").textContent = "Send";
  running = null;
  follow();
}

function submit() {
  const content = $("message").value;
  if (running || !content.trim()) return;
  $("message").value = "";
  send(content);
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else submit();
});

$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

$("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  $("message").focus();
});

findModel().catch(() => {}); // the figures say if the server is down, and sending tries again
