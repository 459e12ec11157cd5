// The server's figures, from /metrics. Replicas each have their own samples, which are summed.

const FORMS = { record: "records", hot: "hot copies", exact: "exact", state: "recurrent states" };
const KEPT = { adaptive: "record", aqua: "record", direct: "hot" }; // the form that every page has, by mode
const STAGES = { text: "writing text", sensitivity: "measuring sensitivity", fit: "fitting codes", loss: "measuring loss" };
const HISTORY = 60; // readings of the speed
const speeds = Array(HISTORY + 1).fill(0);
let previous = null;

// Prometheus text, as a function from a metric's name to its samples: each one's labels, and `value`.
function parseMetrics(text) {
  const found = {};
  for (const [, name, labels, value] of text.matchAll(/^([\w:]+)\{(.*)\} (\S+)/gm)) {
    const pairs = [...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((match) => match.slice(1));
    (found[name] ??= []).push({ ...Object.fromEntries(pairs), value: Number(value) });
  }
  return (name) => found[name] ?? [];
}

const total = (samples) => samples.reduce((sum, { value }) => sum + value, 0);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const number = bytes / 1024 ** power;
  return `${number.toFixed(power && number < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function showSpeed(metric) {
  const now = { time: performance.now(), tokens: total(metric("vllm:generation_tokens_total")) };
  // The counter falls when the server restarts.
  const speed = previous ? (1000 * Math.max(0, now.tokens - previous.tokens)) / (now.time - previous.time) : 0;
  previous = now;
  speeds.push(speed);
  speeds.shift();
  const most = Math.max(1, ...speeds);
  $("speed").textContent = speed && speed < 10 ? speed.toFixed(1) : count(speed);
  $("history").setAttribute("points", speeds.map((value, x) => `${x},${20 - (20 * value) / most}`).join(" "));
  const [running, waiting] = ["running", "waiting"].map((state) => total(metric(`vllm:num_requests_${state}`)));
  $("requests").textContent = `${count(running)} running, ${count(waiting)} waiting, ${count(now.tokens)} tokens so far`;
}

function showCalibration(metric) {
  const status = metric("aquaserve:calibration_info").find(({ state }) => state !== "done");
  $("calibration").hidden = !status;
  if (!status) return;
  const failed = status.state === "failed";
  const [progress, left] = ["progress", "seconds_left"].map((name) => metric(`aquaserve:calibration_${name}`)[0]?.value);
  const time = !left ? "" : `, about ${left >= 90 ? `${count(left / 60)} min` : `${count(left)} s`} left`;
  const deferred = total(metric("aquaserve:num_requests_deferred"));
  Object.assign($("progress"), { value: progress, hidden: failed });
  $("stage").className = failed ? "error" : "";
  $("stage").textContent = failed
    ? "Calibration failed. The server's log says why."
    : `${count(100 * progress)}% done, ${STAGES[status.stage] ?? status.stage}${time}`;
  $("meanwhile").textContent = failed
    ? "The cache stays exact."
    : `Until then the cache is exact.${deferred ? ` Requests that are too long for it, and wait: ${count(deferred)}.` : ""}`;
}

function showCache(metric) {
  const configs = metric("vllm:cache_config_info");
  if (!configs.length) throw new Error("No engine is running.");
  const [config] = configs;
  const [{ value: bits }] = metric("aquaserve:kv_cache_bits_per_value");
  const budget = total(metric("aquaserve:kv_cache_bytes"));
  const fit = configs.reduce((sum, one) => sum + one.block_size * one.num_gpu_blocks, 0);
  const held = (name, form, tier) =>
    total(metric(`aquaserve:kv_${name}`).filter((one) => one.form === form && one.tier === tier));
  const used = total(metric("aquaserve:kv_bytes").filter((one) => one.tier === "device"));

  $("mode").textContent = `${config.cache_dtype}, ${bits.toFixed(2)} bits a value: ${size(used)} of ${size(budget)}`;
  for (const part of $("fill").children) {
    const bytes = held("bytes", part.className, "device");
    part.hidden = !bytes;
    part.style.width = `${(100 * bytes) / budget}%`;
  }
  const places = new Map(metric("aquaserve:kv_pages").map((one) => [`${one.form} ${one.tier}`, one]));
  const rows = [...places.values()].map(({ form, tier }) => {
    const cells = [FORMS[form] ?? form, tier, count(held("pages", form, tier)), size(held("bytes", form, tier))];
    return element("tr", form, ...cells.map((text) => element("td", "", text)));
  });
  $("holdings").replaceChildren(...rows);
  $("capacity").textContent = `A page is ${config.block_size} tokens, and ${count(fit)} tokens fit.`;

  // Every form on the device counts against the saving, also hot copies that would make way if memory ran short.
  const form = KEPT[config.cache_dtype];
  const kept = held("bytes", form, "device");
  const plain = (kept * 16) / bits;
  const paged = used - held("bytes", "state", "device"); // recurrent states are the same in any cache
  $("saved").textContent = size(Math.max(0, plain - paged));
  $("saving").textContent = !form
    ? "This cache is not compressed."
    : !kept
      ? `Pages are kept once a conversation passes ${config.block_size} tokens.`
      : `At 16 bits these pages would take ${size(plain)}. They take ${size(paged)}` +
        (paged > kept ? `, and ${size(kept)} as ${FORMS[form]} alone.` : ".");
}

function showExperts(metric) {
  const layers = [];
  for (const { layer, expert, value } of metric("aquaserve:expert_tokens_total")) {
    (layers[layer] ??= [])[expert] = (layers[layer][expert] ?? 0) + value;
  }
  $("experts").hidden = !layers.length;
  if (!layers.length) return;
  const cells = layers.flatMap((loads, layer) => {
    const even = loads.reduce((a, b) => a + b) / loads.length;
    return loads.map((tokens, expert) => ({ layer, expert, tokens, share: even ? tokens / even : 0 }));
  });
  const busiest = cells.reduce((a, b) => (b.share > a.share ? b : a));
  const grid = $("load");
  if (grid.children.length !== cells.length) grid.replaceChildren(...cells.map(() => element("i", "")));
  grid.style.gridTemplateColumns = `repeat(${layers[0].length}, 1fr)`;
  cells.forEach(({ layer, expert, tokens, share }, index) => {
    grid.children[index].title = `Layer ${layer}, expert ${expert}: ${count(tokens)} tokens`;
    grid.children[index].style.setProperty("--load", `${Math.round((100 * share) / (busiest.share || 1))}%`);
  });
  $("balance").textContent =
    "A row for each layer, and a column for each expert. " +
    (busiest.share
      ? `The busiest is expert ${busiest.expert} of layer ${busiest.layer}, with ${busiest.share.toFixed(1)}× an even share. ` +
        `Unused: ${count(cells.filter((cell) => !cell.tokens).length)} of ${count(cells.length)}.`
      : "None has had a token yet.");
}

async function poll() {
  let problem = "";
  let text = "";
  try {
    if (document.hidden) {
      previous = null; // a tab that nobody sees costs the server nothing
    } else {
      text = await (await request("metrics", { signal: AbortSignal.timeout(15000) })).text();
      const metric = parseMetrics(text);
      for (const show of [showSpeed, showCalibration, showCache, showExperts]) show(metric);
    }
  } catch (error) {
    problem = `No figures. ${error.message}`;
  }
  if ($("state").textContent !== problem) $("state").textContent = problem;
  document.querySelector("aside").classList.toggle("stale", problem !== "");
  // Thousands of experts make a reading dear, so then it is taken less often.
  setTimeout(poll, Math.max(1000, text.length / 100));
}

poll();
