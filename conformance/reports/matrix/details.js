// The panel that a cell opens. Text from results only ever becomes text nodes.

const PAGE = 50;
const STATE_OF = {
  failed: "failed", crashed: "failed", timeout: "failed", known_failure: "known_failure",
  unexpected_pass: "known_failure", error: "not_run", not_run: "not_run", passed: "passed",
  gated: "gated", unavailable: "not_run", unsupported: "unsupported",
};
const WORST_FIRST = Object.keys(STATE_OF);
const CASE_TEXTS = ["id", "method", "status", "check", "message", "behaviour", "replay", "reason", "unobserved", "map"];
const dialog = document.getElementById("details");

let parsed;
const data = () => (parsed ??= JSON.parse(document.getElementById("data").textContent));
const commas = (number) => number.toLocaleString("en");
const spoken = (status) => status.replaceAll("_", " ");
const percent = (share) => (share < 10 ? `${Math.round(100 * share)}%` : `${Number(share.toPrecision(3))}×`);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter(Boolean));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const icon = (state) => svg("svg", { class: "icon", "aria-hidden": true }, svg("use", { href: `#i-${state}` }));

function button(label, action, extra = "") {
  const node = html("button", { type: "button", class: `plain ${extra}` }, label);
  node.addEventListener("click", () => action(node));
  return node;
}

function casesOf(cells) {
  const { strings } = data();
  const cases = cells.flatMap((cell) => cell.cases).map(([share, seed, ...texts]) => {
    const one = { share, seed };
    CASE_TEXTS.forEach((name, index) => (one[name] = strings[texts[index]]));
    one.rank = WORST_FIRST.indexOf(one.status);
    return one;
  });
  return cases.sort((a, b) => a.rank - b.rank || (b.share ?? 1e300) - (a.share ?? 1e300));
}

function verdict(cell, cases) {
  const counts = new Map();
  for (const { status } of cases) counts.set(status, (counts.get(status) ?? 0) + 1);
  return html("div", { class: `verdict ${cell.state}` },
    html("strong", {}, icon(cell.state), data().labels[cell.state]),
    cell.note && html("p", {}, cell.note),
    html("p", {}, [...counts].map(([status, count]) => `${commas(count)} ${spoken(status)}`).join(" · ")));
}

function histogram(cases) {
  const bins = Array(11).fill(0);
  for (const { status, share } of cases) {
    if (status === "passed" && share !== null) bins[Math.min(Math.max(Math.ceil(share * 10) - 1, 0), 9)] += 1;
    else if (status === "failed" || (status === "known_failure" && share > 1)) bins[10] += 1;
  }
  const most = Math.max(...bins);
  if (!most) return [];
  const bars = bins.map((count, index) => html("div", { class: index < 10 ? "passed" : "failed" },
    count && html("span", {}, commas(count)),
    html("i", { style: `height:${count && 2 + (50 * count) / most}px` }),
    html("small", {}, index < 10 ? `${10 * index + 10}%` : "over")));
  return [
    html("h3", {}, "Error against limit"),
    html("p", { class: "soft" }, "Cases by the share of its limit that their worst check uses. Rounding alone can come to 100%."),
    html("div", { class: "histogram" }, bars),
  ];
}

function duration(seconds) {
  const [unit, size] = seconds < 1e-3 ? ["µs", 1e-6] : seconds < 1 ? ["ms", 1e-3] : ["s", 1];
  return `${Number((seconds / size).toPrecision(3))} ${unit}`;
}

function timings(speeds) {
  if (!speeds.length) return [];
  const row = (tag, texts) => html("tr", {}, texts.map((text) => html(tag, {}, text || "–")));
  const rows = speeds.map((speed) => row("td", [
    Object.entries(speed.params).filter(([, value]) => value !== null).map((pair) => pair.join(" ")).join(", "),
    speed.method,
    speed.median_seconds && duration(speed.median_seconds),
    speed.flop_share > speed.bandwidth_share
      ? `${percent(speed.flop_share)} of FLOPs`
      : speed.bandwidth_share && `${percent(speed.bandwidth_share)} of bandwidth`,
    speed.speedup && `${speed.speedup.toFixed(2)}× ${speed.peer ?? ""}`,
  ]));
  const head = row("th", ["Shape", "Method", "Median", "Ceiling", "Speed"]);
  return [html("h3", {}, "Speed"), html("div", { class: "wide" }, html("table", { class: "timings" }, head, rows))];
}

function errorMap(text) {
  const { output, shape, cell, cells } = JSON.parse(text);
  if (![shape, cell, cells].every(Array.isArray) || !cells.length) return null;
  const rows = cells.slice(0, 64).map((row) => [...String(row).slice(0, 64)].map(Number));
  const squares = rows.flatMap((row, y) => row.flatMap((ninths, x) => {
    const square = (side, extra) =>
      svg("rect", { x: x + (1 - side) / 2, y: y + (1 - side) / 2, width: side, height: side, rx: 0.1, ...extra });
    return [square(0.9, { class: "right" }), ninths > 0 && square(0.3 + (0.6 * ninths) / 9)];
  }));
  const wrong = rows.flat().filter(Boolean).length;
  const caption = `Where ${output} is wrong: ${wrong} of ${rows.flat().length} parts. It is ${shape.join(" × ")}, ` +
    `and a part is ${cell.join(" × ")}. A larger square has more wrong elements.`;
  const size = { viewBox: `0 0 ${rows[0].length} ${rows.length}`, preserveAspectRatio: "xMinYMin" };
  const style = `max-width:${rows[0].length * 15}px`;
  return html("figure", { class: "failed" },
    svg("svg", { ...size, style, role: "img", "aria-label": caption }, squares),
    html("figcaption", { class: "soft" }, caption));
}

function replay(command) {
  const text = html("pre", {}, command);
  const copy = button("Copy", async (node) => {
    getSelection().selectAllChildren(text);
    const copied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
    node.textContent = copied ? "Copied" : "Selected";
  });
  return html("div", { class: "replay" }, text, copy);
}

function caseBody(one) {
  const facts = [spoken(one.status), one.method && `method ${one.method}`, one.check && `check: ${one.check}`,
    one.method && `seed ${one.seed}`, one.unobserved && `not observed: ${one.unobserved}`];
  return html("div", {},
    html("p", { class: "soft" }, facts.filter(Boolean).join(" · ")),
    one.reason && !one.message?.includes(one.reason) && html("p", {}, `Known: ${one.reason}`),
    one.message && html("pre", {}, one.message),
    one.behaviour && html("p", {}, `Behaviour: ${one.behaviour}`),
    one.map && errorMap(one.map),
    one.replay && replay(one.replay));
}

function caseRow(one) {
  const state = STATE_OF[one.status];
  const measured = one.share !== null;
  const share = html("span", { class: "share" },
    measured ? `${percent(one.share)} of limit` : spoken(one.status),
    measured && html("span", { class: "meter" }, html("i", { style: `width:${percent(Math.min(one.share, 1))}` })));
  const status = measured && html("span", { class: "unseen" }, `, ${spoken(one.status)}, `);
  const row = html("details", { class: `case ${state}` },
    html("summary", {}, icon(state), html("code", {}, one.id, status), share));
  row.addEventListener("toggle", () => row.append(caseBody(one)), { once: true });
  return row;
}

function caseList(cases) {
  if (!cases.length) return [];
  const label = "Filter cases by id, status or message";
  const search = html("input", { type: "search", class: "plain", placeholder: label, "aria-label": label });
  const list = html("div");
  let matching = cases;
  const extend = () => {
    const rows = matching.slice(list.children.length, list.children.length + PAGE).map(caseRow);
    list.append(...rows);
    more.textContent = `Show more (${commas(matching.length - list.children.length)} left)`;
    more.hidden = list.children.length === matching.length;
    return rows[0];
  };
  const more = button("", () => extend().firstChild.focus(), "more");
  search.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/);
    matching = cases.filter((one) => {
      one.text ??= `${one.id} ${spoken(one.status)} ${one.status} ${one.message}`.toLowerCase();
      return words.every((word) => one.text.includes(word));
    });
    list.replaceChildren();
    extend();
  });
  extend().open = cases[0].rank < WORST_FIRST.indexOf("passed");
  return [html("h3", {}, `Cases (${commas(cases.length)}), worst first`), search, list, more];
}

function aboutBackend(column, op) {
  const methods = column.methods.filter((method) => method.op === op).map((method) => [method.name, method.claims]);
  const facts = Object.entries(column.facts).map(([label, values]) => [label, values.join("; ")]);
  const pairs = [...methods, ...facts].map(([label, text]) => [html("dt", {}, label), html("dd", {}, text)]);
  return pairs.length &&
    html("details", { class: "about" }, html("summary", {}, "Claims, arithmetic and versions"), html("dl", { class: "facts" }, pairs));
}

// A formatIndex of -1 stands for all of the op's formats.
function openDetails(opIndex, formatIndex, columnIndex) {
  const op = data().ops[opIndex];
  const column = data().columns[columnIndex];
  const rows = formatIndex < 0 ? op.formats : [op.formats[formatIndex]];
  const cell = (formatIndex < 0 ? op : rows[0]).cells[columnIndex];
  const cases = casesOf(rows.map((row) => row.cells[columnIndex]));
  const title = html("div", {},
    html("h2", { id: "details-title" }, `${op.op} ${rows.length === 1 ? rows[0].format : ""}`.trim()),
    html("p", { class: "soft" }, [column.backend, column.hardware].filter(Boolean).join(" on ")));
  dialog.replaceChildren(html("div", {},
    html("header", {}, title, button("Close", () => dialog.close())),
    verdict(cell, cases), histogram(cases), timings(cell.speeds), aboutBackend(column, op.op), caseList(cases)));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
