// The panel that a cell opens.

const dialog = byId("details");

// The table needs none of the data, so it is unpacked for the first panel.
let data, unpacking;
async function unpack() {
  const packed = new Blob([Uint8Array.from(atob(byId("data").textContent), (byte) => byte.charCodeAt(0))]);
  data = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
const unpacked = () => (unpacking ??= unpack());

function verdict(cell, cases) {
  const counts = new Map();
  for (const { status } of cases) counts.set(status, (counts.get(status) ?? 0) + 1);
  return html("div", { class: `verdict ${cell.state}` },
    html("strong", {}, icon(cell.state), data.labels[cell.state]),
    cell.note && html("p", {}, linked(cell.note)),
    cases.length && html("p", {}, "Cases: ", [...counts].map(([status, count]) => `${commas(count)} ${spoken(status)}`).join(" · ")));
}

function precision(cell) {
  if (!cell.arithmetic.length) return [];
  const { classes, strings } = data;
  const rows = cell.arithmetic.map(([method, name, words, count, worst]) => [
    html("span", {}, html("b", { class: "class" }, name), ` ${classes[name]}`),
    html("span", {}, html("code", {}, strings[method]), ` ${strings[words]}`),
    commas(count),
    worst !== null && `${percent(worst)} of limit`,
  ]);
  return [
    html("h3", {}, "Precision"),
    html("p", { class: "soft" }, "Each limit follows from what the method declares, so a looser class has wider limits. " +
      "A smaller share of a wider limit is not a smaller error."),
    grid("precision", ["Class", "Declared arithmetic", "Cases", "Worst pass"], rows),
  ];
}

// The row's errors in every column, so that they can be compared.
function relativeErrors(cells, own) {
  const { columns, outputs } = data;
  if (!Object.keys(own.errors).length) return [];
  const types = outputs.filter((type) => type in own.errors);
  const figures = ([median, worst, count]) =>
    html("span", { title: counted(count, "case") }, scientific(median), " ", html("span", { class: "soft" }, `(${scientific(worst)})`));
  const rows = cells.flatMap((cell, index) => (types.some((type) => type in cell.errors) ? [[
    html(cell === own ? "b" : "span", {}, columns[index].name),
    ...types.map((type) => cell.errors[type] && figures(cell.errors[type])),
  ]] : []));
  return [
    html("h3", {}, "Relative error"),
    html("p", { class: "soft" }, "‖output − exact‖ / ‖exact‖ of the passed cases on normal data, by the output's type: " +
      "the median (the worst). The scale is the same for all, but each backend runs the cases that it claims."),
    grid("errors", ["Backend", ...types], rows),
  ];
}

function duration(seconds) {
  const [unit, size] = seconds < 1e-3 ? ["µs", 1e-6] : seconds < 1 ? ["ms", 1e-3] : ["s", 1];
  return `${Number((seconds / size).toPrecision(3))}\u00a0${unit}`;
}

function timings(speeds) {
  if (!speeds.length) return [];
  const rows = speeds.map((speed) => [
    Object.entries(speed.params).filter(([, value]) => value !== null).map((pair) => pair.join(" ")).join(", "),
    speed.method,
    speed.median_seconds && duration(speed.median_seconds),
    speed.flop_share > speed.bandwidth_share
      ? `${percent(speed.flop_share)} of FLOPs`
      : speed.bandwidth_share && `${percent(speed.bandwidth_share)} of bandwidth`,
    speed.peer && [speed.peer, speed.peer_method].filter(Boolean).join(" "),
    speed.speedup && speed.median_seconds && duration(speed.speedup * speed.median_seconds),
    speed.speedup && `${speed.speedup.toFixed(2)}×`,
  ]);
  const headings = ["Shape", "Method", "Median", "Ceiling", "Peer", "Peer's median", "Speed"];
  return [html("h3", {}, "Speed"), grid("timings", headings, rows)];
}

function aboutBackend(column, op) {
  const methods = column.methods.filter((method) => method.op === op).map((method) => [method.name, method.claims]);
  const facts = Object.entries(column.facts).map(([label, values]) => [label, values.join("; ")]);
  const pairs = [...methods, ...facts].map(([label, text]) => [html("dt", {}, label), html("dd", {}, text)]);
  return pairs.length &&
    html("details", { class: "about" }, html("summary", {}, "Claims and versions"), html("dl", { class: "facts" }, pairs));
}

function showPanel(title, column, ...parts) {
  const heading = html("div", {},
    html("h2", { id: "details-title" }, title),
    html("p", { class: "soft" }, [column.backend, column.hardware].filter(Boolean).join(" on ")));
  dialog.replaceChildren(html("div", {}, html("header", {}, heading, button("Close", dismiss)), ...parts));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

// A formatIndex of -1 stands for all of the op's formats.
function openDetails(opIndex, formatIndex, columnIndex) {
  const op = data.ops[opIndex];
  const column = data.columns[columnIndex];
  const rows = formatIndex < 0 ? op.formats : [op.formats[formatIndex]];
  const { cells } = formatIndex < 0 ? op : rows[0];
  const cell = cells[columnIndex];
  const cases = casesOf(rows.map((row) => row.cells[columnIndex]), data.strings);
  const format = rows.length > 1 ? "" : rows[0].format || (formatIndex < 0 ? "" : "default");
  showPanel(`${op.op} ${format}`.trim(), column,
    verdict(cell, cases), histogram(cases), precision(cell), relativeErrors(cells, cell), timings(cell.speeds),
    aboutBackend(column, op.op), caseList(cases));
}

// A drag that selects text can end on the backdrop, and counts as a click there.
const onBackdrop = (event) => event.target === dialog && event.clientX < dialog.getBoundingClientRect().left;
let pressedBackdrop = false;
dialog.addEventListener("pointerdown", (event) => (pressedBackdrop = onBackdrop(event)));
dialog.addEventListener("click", (event) => pressedBackdrop && onBackdrop(event) && dismiss());
