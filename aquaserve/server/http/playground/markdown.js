// The Markdown that models write, as elements. HTML in it stays text, and an image is only a link, so nothing loads.

const DEEPEST = 12; // of quotes, lists and emphasis inside each other. Below that, text is left as it is.
const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}#{1,6} +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +/;
const UNDER_HEAD = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// The lengths are bounded, so that a line of unclosed marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#>!.[\]-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<url>https?:\/\/[^\s()]{1,2000})\)/,
    /(?<![\p{L}\p{N}](?=_|\*[^*]))(?<mark>\*{1,3}|_{1,3}|~~)(?<inner>[^\s*_](?:.{0,999}?[^\s*_\\])??)\k<mark>(?!(?<=_)[\p{L}\p{N}]|\*)/u,
  ].map((part) => part.source).join("|"),
  "gsu",
);

function spans(text, depth) {
  const nodes = [];
  let end = 0;
  for (const { 0: whole, index, groups } of depth < DEEPEST ? text.matchAll(SPAN) : []) {
    const { escaped, code, label, url, mark, inner } = groups;
    nodes.push(text.slice(end, index));
    end = index + whole.length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", "", code));
    else if (url) {
      const link = element("a", "", ...spans(label, depth + 1));
      nodes.push(Object.assign(link, { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }));
    } else {
      const tags = mark === "~~" ? ["s"] : [["em"], ["strong"], ["em", "strong"]][mark.length - 1];
      nodes.push(...tags.reduce((inside, tag) => [element(tag, "", ...inside)], spans(inner, depth + 1)));
    }
  }
  return [...nodes, text.slice(end)];
}

function table([head, , ...rows]) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (tag, line) => element("tr", "", ...cells(line).map((cell) => element(tag, "", ...spans(cell.trim(), 0))));
  const body = element("tbody", "", ...rows.map((line) => row("td", line)));
  return element("div", "table", element("table", "", element("thead", "", row("th", head)), body));
}

function list(lines, depth) {
  const [, indent, first] = lines[0].match(ITEM);
  const items = [];
  for (const line of lines) {
    const marker = line.match(ITEM);
    if (marker && marker[1].length < indent.length + 2) {
      items.push({ width: marker[0].length, lines: [line.slice(marker[0].length)] });
    } else {
      items.at(-1).lines.push(line.slice(Math.min(items.at(-1).width, line.search(/\S|$/))));
    }
  }
  const made = element(first ? "ol" : "ul", "", ...items.map((item) => element("li", "", ...blocks(item.lines, depth + 1))));
  return first ? Object.assign(made, { start: Number(first) }) : made;
}

// Cuts lines into blocks. Each has its text, and a function that makes its element.
function* split(lines, depth) {
  const startsTable = (at) => lines[at].includes("|") && UNDER_HEAD.test(lines[at + 1] ?? "");
  const starts = (at) => startsTable(at) || [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(lines[at]));
  for (let at = 0; at < lines.length; ) {
    const [start, line] = [at++, lines[at - 1]];
    const take = (belongs) => {
      while (at < lines.length && belongs(lines[at])) at++;
      return lines.slice(start, at);
    };
    let make, found;
    if (!line.trim()) continue;
    if ((found = line.match(FENCE))) {
      const [, indent, fence] = found;
      const [, ...code] = take((one) => !(one.trim().startsWith(fence) && /^ *[`~]+ *$/.test(one)));
      const text = code.map((one) => (one.startsWith(indent) ? one.slice(indent.length) : one)).join("\n");
      make = () => element("pre", "", element("code", "", text));
      at++;
    } else if ((found = line.match(HEADING))) {
      make = () => element("h3", "", ...spans(found[1], depth));
    } else if (RULE.test(line)) {
      make = () => element("hr", "");
    } else if (depth < DEEPEST && QUOTE.test(line)) {
      const quoted = take((one) => QUOTE.test(one)).map((one) => one.replace(QUOTE, ""));
      make = () => element("blockquote", "", ...blocks(quoted, depth + 1));
    } else if (depth < DEEPEST && (found = line.match(ITEM))) {
      const alike = (one) => ITEM.test(one) && !RULE.test(one) && !one.match(ITEM)[2] === !found[2];
      const own = take((one) => !one.trim() || /^(  |\t)/.test(one) || alike(one));
      make = () => list(own, depth);
    } else if (startsTable(start)) {
      const own = take((one) => one.includes("|"));
      make = () => table(own);
    } else {
      const own = take((one) => one.trim() && !starts(at));
      make = () => element("p", "", ...spans(own.join("\n"), depth));
    }
    yield { text: lines.slice(start, at).join("\n"), make };
  }
}

function blocks(lines, depth) {
  return [...split(lines, depth)].map(({ make }) => make());
}

// Returns a function that shows a growing text in `parent`. Blocks that haven't changed stay, and so does a selection.
function markdownIn(parent) {
  let shown = [];
  return (text) => {
    const found = [...split(text.split(/\r?\n/), 0)];
    let same = 0;
    while (same < found.length && found[same].text === shown[same]?.text) same++;
    while (parent.children.length > same) parent.lastChild.remove();
    parent.append(...found.slice(same).map(({ make }) => make()));
    shown = found;
  };
}
