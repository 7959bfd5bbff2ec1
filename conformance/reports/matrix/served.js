// The panel of a model on a backend.

const KERNEL_TEXTS = ["op", "format", "state", "note", "uses", "replaces", "methods", "counts", "example", "row"];

function kernelRow(kernel, column) {
  const path = [kernel.op, kernel.row || "default", column.backend, column.hardware].map(encodeURIComponent).join("/");
  const line = (...parts) => html("p", { class: "soft" }, parts);
  return html("div", { class: `kernel ${kernel.state}` },
    icon(kernel.state),
    html("div", {},
      html("p", {}, html("code", {}, html("b", {}, kernel.op), ` ${kernel.format}`)),
      kernel.note && html("p", {}, linked(kernel.note)),
      kernel.replaces && html("p", {}, `It stands in for ${kernel.replaces}.`),
      kernel.counts && line(`Cases of ${kernel.methods}: ${kernel.counts}`),
      kernel.example && line(`It fails ${kernel.example}`),
      line(`For ${kernel.uses}`),
      kernel.counts && button("Open its cases", () => visit({ cell: path }), "link")),
    html("span", { class: "share" }, data.labels[kernel.state]));
}

function openModel(group, modelIndex, columnIndex) {
  const { strings, models, columns } = data;
  const [model, column] = [models[modelIndex], columns[columnIndex]];
  const cell = model.cells[columnIndex];
  const kernels = cell.kernels.map(([needed, ...texts]) =>
    ({ needed, ...Object.fromEntries(KERNEL_TEXTS.map((name, index) => [name, strings[texts[index]]])) }));
  const section = (title, rows) => (rows.length ? [html("h3", {}, `${title} (${rows.length})`), ...rows] : []);
  const having = (test) => kernels.filter(test).map((kernel) => kernelRow(kernel, column));
  const uncovered = model.uncovered.map((part) => html("div", { class: "kernel not_run" }, icon("not_run"), html("p", {}, part)));
  showPanel(`${group.dataset.op}, ${group.rows[0].dataset.format}`, column,
    verdict(cell, []),
    section("Not passed", having((kernel) => kernel.needed && kernel.state !== "passed")),
    section("Parts that the harness has no op for", uncovered),
    section("Passed", having((kernel) => kernel.needed && kernel.state === "passed")),
    section("Kernels that it can do without", having((kernel) => !kernel.needed)),
    html("h3", {}, "Assumed"),
    [model.title, ...model.notes].map((text) => html("p", { class: "soft" }, text)));
}
