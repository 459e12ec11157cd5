// The conversation. It is kept for as long as the tab is, so that a reload doesn't lose it.

const SAVED = `aquaserve ${BASE}`;
const FULL = "This conversation fills the model's context. Choose New chat to go on.";
let turns = []; // each has a question, and may have reasoning, an answer, a note and an error
let running = null; // the AbortController of the answer that is being written

function save() {
  try {
    sessionStorage.setItem(SAVED, JSON.stringify(turns));
  } catch {} // storage may be forbidden or full, and the chat goes on without it
}

function restore() {
  try {
    turns = JSON.parse(sessionStorage.getItem(SAVED)) ?? [];
  } catch {}
  for (const turn of turns) show(turn)();
  scrollToEnd();
}

// What is on the screen, but for questions that were refused. Many templates insist that roles alternate, so a
// question that was stopped before its answer began joins the next.
function messages() {
  const found = [];
  for (const { question, answer } of turns.filter((turn) => !turn.unsent)) {
    if (found.at(-1)?.role === "user") found.at(-1).content += `\n\n${question}`;
    else found.push({ role: "user", content: question });
    if (answer) found.push({ role: "assistant", content: answer });
  }
  return found;
}

async function findModel(signal) {
  const { data } = await (await request("v1/models", { signal })).json();
  $("model").textContent = data[0].id;
  return data[0];
}

// Draws the text as it grows and follows it, unless the reader has scrolled up. Once a frame, since that costs a layout.
let scrolledTo = 0;
let frame = 0;
function follow(draw) {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => {
    const following = $("log").scrollTop >= scrolledTo - 40;
    draw();
    if (following) scrollToEnd();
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

// Adds a turn to the page, and returns a function that brings it up to date.
function show(turn) {
  const [question, answer, reasoning] = [element("article", "user", turn.question), element("div", "answer"), element("p", "reasoning")];
  const thoughts = element("details", "", element("summary", "", "Reasoning"), reasoning);
  const [note, error, bar, read] = [element("p", "note"), element("p", "error"), element("progress", ""), new Text()];
  const reading = element("p", "note reading", bar, read);
  const reply = element("article", "assistant", thoughts, reading, answer, note, error);
  const render = markdownIn(answer);
  thoughts.open = Boolean(running);
  bar.setAttribute("aria-label", "Reading the conversation");
  $("log").append(question, reply);
  return ({ busy, progress } = {}) => {
    reply.setAttribute("aria-busy", Boolean(busy)); // so that a screen reader waits for the whole answer
    question.classList.toggle("unsent", Boolean(turn.unsent));
    for (const [part, text] of [[reasoning, turn.reasoning], [note, turn.note], [error, turn.error]]) {
      if (part.textContent !== text) part.textContent = text;
      part.hidden = !text;
    }
    thoughts.hidden = !turn.reasoning;
    reading.hidden = !busy || !progress;
    if (progress?.total) Object.assign(bar, { max: progress.total, value: progress.processed });
    read.data = progress?.total ? `Read ${count(progress.processed)} of ${count(progress.total)} tokens` : "Waiting for the model";
    render(turn.answer);
  };
}

async function send(content) {
  const turn = { question: content, reasoning: "", answer: "", note: "", error: "" };
  const { signal } = (running = new AbortController());
  const state = { busy: true, progress: {} };
  const draw = show(turn).bind(null, state);
  turns.push(turn);
  [$("send").disabled, $("stop").disabled] = [true, false];
  draw();
  scrollToEnd();
  try {
    const body = { messages: messages(), stream: true, stream_options: { include_usage: true }, return_progress: true };
    const { id, max_model_len: longest } = await findModel(signal); // each time, since the server may have another now
    if ($("temperature").value) body.temperature = $("temperature").valueAsNumber; // otherwise the model's own
    const start = performance.now();
    let firstToken, finish;
    for await (const chunk of chunks(await request("v1/chat/completions", { body: { model: id, ...body }, signal }))) {
      const { choices, usage } = chunk;
      state.progress = chunk.prompt_progress;
      if (!state.progress) firstToken ??= performance.now() - start;
      finish ??= choices[0]?.finish_reason;
      const delta = choices[0]?.delta ?? {};
      turn.reasoning += delta.reasoning ?? delta.reasoning_content ?? "";
      turn.answer += delta.content ?? "";
      if (usage) turn.note = describe(usage, finish, firstToken);
      if (usage?.total_tokens >= longest) turn.error = FULL;
      follow(draw);
    }
  } catch (error) {
    const tooLong = turns.some((one) => one !== turn && !one.unsent) ? FULL : "This message is too long for the model.";
    if (signal.aborted) turn.note = "Stopped.";
    else turn.error = error.code === "context_length_exceeded" ? `${tooLong} ${error.message}` : error.message;
    turn.unsent = !signal.aborted && !turn.answer;
    if (turn.unsent) $("message").value ||= content; // to mend it, or to try again
  }
  [state.busy, running, $("send").disabled, $("stop").disabled] = [false, null, false, true];
  draw();
  follow(draw);
  save();
}

function submit() {
  const content = $("message").value;
  if (running || !content.trim()) return;
  $("message").value = "";
  $("message").focus(); // since the button is about to be disabled
  send(content);
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});

$("stop").addEventListener("click", () => {
  running?.abort();
  $("message").focus();
});

addEventListener("pagehide", () => {
  if (running && turns.length) turns.at(-1).note = "Stopped.";
  running?.abort();
  save();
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
  turns = [];
  save();
  $("log").replaceChildren();
  $("message").focus();
});

restore();
findModel().catch(() => {}); // the figures say if the server is down, and sending tries again
