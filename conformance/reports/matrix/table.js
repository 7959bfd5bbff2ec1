// The table: folding, focus and keys.

const table = byId("matrix");
const headers = [...table.tHead.rows[0].cells];
const groups = [...table.tBodies];
const groupsOf = (view) => groups.filter((group) => group.dataset.view === view);
const foldable = groups.filter((group) => group.rows.length > 1);
const formatRows = (group) => [...group.rows].slice(group.rows.length > 1 ? 1 : 0);

// The table is one stop for Tab, and the arrow keys move inside it.
let stop = null;
function moveStop(node) {
  if (stop) stop.tabIndex = -1;
  stop = node;
  if (stop) stop.tabIndex = 0;
}
const rowShown = (row) =>
  !row.hidden && !row.parentNode.hidden && !(row.sectionRowIndex && row.parentNode.matches(".folded:not(.narrowed)"));
const shownButtons = (row) => [...row.querySelectorAll(":scope > :not([hidden]) > button:enabled")];
const isShown = (node) => !node.disabled && !node.parentNode.hidden && rowShown(node.closest("tr"));
const shownRows = () => groups.flatMap((group) => [...group.rows]).filter((row) => rowShown(row) && shownButtons(row).length);

function keepStopShown() {
  if (stop && isShown(stop)) return;
  moveStop(shownRows()[0]?.querySelector("td:not([hidden]) > button") ?? null);
}

function fold(some, folded) {
  for (const group of some) {
    group.classList.toggle("folded", folded);
    group.querySelector(".toggle").setAttribute("aria-expanded", !folded);
  }
  byId("fold").textContent = allFolded() ? "Show formats" : "Hide formats";
  keepStopShown();
}
const allFolded = () => foldable.every((group) => group.classList.contains("folded"));

// Clear of the headings, which stick to the top and the left.
function reveal(node) {
  table.parentNode.style.scrollPadding = `${headers[0].offsetHeight + 4}px 4px 4px ${headers[0].offsetWidth + 4}px`;
  node.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function focusCell(cell) {
  const row = cell.parentNode;
  if (row.sectionRowIndex) fold([row.parentNode], false);
  if (!isShown(cell.firstElementChild)) return;
  moveStop(cell.firstElementChild);
  stop.focus({ preventScroll: true });
  reveal(stop);
}

function neighbour(node, key) {
  const row = node.closest("tr");
  const [rows, buttons] = [shownRows(), shownButtons(row)];
  const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10 };
  if (key in steps) {
    const next = rows[Math.min(Math.max(rows.indexOf(row) + steps[key], 0), rows.length - 1)];
    return next.cells[node.parentNode.cellIndex].querySelector("button:enabled") ?? shownButtons(next)[0];
  }
  const at = buttons.indexOf(node);
  return buttons[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: buttons.length - 1 }[key]];
}

table.addEventListener("keydown", (event) => {
  const next = !(event.altKey || event.metaKey) && neighbour(event.target, event.key);
  if (!next) return;
  event.preventDefault();
  moveStop(next);
  next.focus({ preventScroll: true });
  reveal(next);
});
table.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && reveal(event.target));
table.addEventListener("click", (event) => {
  const node = event.target.closest("button");
  if (node?.matches(".cell")) visit({ cell: cellPath(node.parentNode) });
  else if (node) fold([node.closest("tbody")], node.getAttribute("aria-expanded") === "true");
});
byId("fold").addEventListener("click", () => fold(foldable, !allFolded()));
byId("fold").hidden = !foldable.length;
fold([], false);
