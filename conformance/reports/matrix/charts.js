// The pictures in a cell's panel.

const FAILURES = ["failed", "crashed", "timeout", "known_failure"];

function histogram(cases) {
  const tenths = Array.from({ length: 10 }, (_, index) => ({ label: `${10 * index + 10}%`, kind: "passed", count: 0 }));
  const over = { label: "over", kind: "failed over", count: 0 };
  const other = { label: "other", kind: "failed", count: 0 };
  let unmeasured = 0;
  for (const { status, share } of cases) {
    if (FAILURES.includes(status)) (share > 1 ? over : other).count += 1;
    else if (status !== "passed" && status !== "unexpected_pass") continue;
    else if (share === null) unmeasured += 1;
    else tenths[Math.min(Math.max(Math.ceil(share * 10) - 1, 0), 9)].count += 1;
  }
  const bins = [...tenths, over, other];
  const most = Math.max(...bins.map((bin) => bin.count));
  if (!most) return [];
  const bars = bins.map(({ label, kind, count }) => html("div", { class: kind },
    count && html("span", {}, commas(count)),
    html("i", { style: `height:${count && 2 + (50 * count) / most}px` }),
    html("small", {}, label)));
  return [
    html("h3", {}, "Error against limit"),
    html("p", { class: "soft" },
      "Cases by the share of its own limit that their worst check uses. Rounding alone can come to 100%.",
      other.count && ` “Other” is ${counted(other.count, "failure")} that no share measures, such as NaN, an exception or a crash.`,
      unmeasured && ` Not drawn: ${counted(unmeasured, "case")} that passed with no share.`),
    html("div", { class: "histogram" }, bars),
  ];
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
