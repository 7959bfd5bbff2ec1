// The address holds the open cell and the filters, as #op/format/backend/hardware?by=…&search=…&state=…
// A model and the form in which it is served stand in the places of the op and the format.
// Controls only change the address, and the page follows it.

// An op's own row has an empty format, so a format with no name is called "default".
function cellPath(cell) {
  const { backend, hardware } = headers[cell.cellIndex].dataset;
  const row = cell.parentNode;
  const format = row.dataset.format || (row.sectionRowIndex ? "default" : "");
  return [row.parentNode.dataset.op, format, backend, hardware].map(encodeURIComponent).join("/");
}

// Unlike decodeURIComponent, this takes a link that was cut inside an escape.
const decoded = (part) => new URLSearchParams(`=${part.replace(/[+&]/g, encodeURIComponent)}`).get("");

// The hardware may be left out where the backend has one column.
function cellAt(path) {
  const [op, format, backend, hardware] = path.split("/").map(decoded);
  const named = groups.filter((one) => one.dataset.op === op);
  const row = format ? named.flatMap(formatRows).find((one) => (one.dataset.format || "default") === format) : named[0]?.rows[0];
  const own = columns.filter(({ dataset }) => dataset.backend === backend && (hardware ?? dataset.hardware) === dataset.hardware);
  return row && own.length === 1 ? row.cells[own[0].cellIndex] : null;
}

function address(cell) {
  const query = String(new URLSearchParams(Object.entries(readControls()).filter(([, value]) => value)));
  return location.href.split("#")[0] + (cell || query ? `#${cell}${query && `?${query}`}` : "");
}

// Each change is a step for Back, but a search is one step however many keys it took.
function visit({ cell = "", typing = false } = {}) {
  const step = typing && history.state?.typing ? "replaceState" : "pushState";
  history[step]({ typing, opened: Boolean(cell) }, "", address(cell));
  followAddress();
}

let openCell = null;
let leaving = false;

// A cell that was opened here closes as Back closes it. One that a link opened has no step behind it.
function dismiss() {
  if (leaving || !openCell) return;
  leaving = Boolean(history.state?.opened);
  if (leaving) return history.back();
  history.replaceState(null, "", address(""));
  followAddress();
}

function followAddress() {
  leaving = false;
  const [, path, query] = location.hash.match(/^#?([^?]*)(.*)$/);
  const lacking = setControls(Object.fromEntries(new URLSearchParams(query)));
  applyFilters();
  const [before, cell] = [openCell, path ? cellAt(path) : null];
  if (path && !cell) lacking.unshift(`cell ${path.split("/").map(decoded).filter(Boolean).join(" / ")}`);
  byId("notice").textContent = lacking.length ? `The link names what these results do not have: ${lacking.join("; ")}.` : "";
  if (lacking.length) byId("notice").scrollIntoView({ block: "nearest" });
  if (cell === before) return;
  openCell = cell;
  dialog.close();
  focusCell(cell ?? before);
  if (cell) unpacked().then(() => cell === openCell && openPanel(cell));
}

function openPanel(cell) {
  const group = cell.closest("tbody");
  const index = groupsOf(group.dataset.view).indexOf(group);
  if (group.dataset.view === "model") openModel(group, index, cell.cellIndex - 1);
  else openDetails(index, cell.parentNode.sectionRowIndex - 1, cell.cellIndex - 1);
}

dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  dismiss();
});
dialog.addEventListener("close", () => dialog.open || dismiss());
addEventListener("popstate", followAddress);
followAddress();
