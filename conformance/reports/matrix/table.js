
// The table: filters, folding, keys, the theme, and an address for each cell.

const byId = (id) => document.getElementById(id);
const table = byId("matrix");
const headers = [...table.tHead.rows[0].cells];
const groups = [...table.tBodies];
const foldable = groups.filter((group) => group.rows.length > 1);
const chips = [...document.querySelectorAll(".chip")];

// The table is one stop for Tab, and the arrow keys move inside it.
let stop = null;
function moveStop(node) {
  if (stop) stop.tabIndex = -1;
  stop = node;
  if (stop) stop.tabIndex = 0;
}
const rowShown = (row) =>
  !row.hidden && !row.parentNode.hidden && !(row.sectionRowIndex && row.parentNode.classList.contains("folded"));
const shownRows = () => groups.flatMap((group) => [...group.rows]).filter(rowShown);
const shownButtons = (row) => [...row.querySelectorAll(":scope > :not([hidden]) > button")];

function keepStopShown() {
  if (stop && !stop.parentNode.hidden && rowShown(stop.closest("tr"))) return;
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

function applyFilters() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const states = chips.filter((chip) => chip.getAttribute("aria-pressed") === "true").map((chip) => chip.dataset.state);
  const hidden = headers.map((header, index) =>
    index > 0 && ["backend", "hardware"].some((key) => byId(key).value && byId(key).value !== header.dataset[key]));
  for (const row of table.rows) [...row.cells].forEach((cell, index) => (cell.hidden = hidden[index]));
  let shown = 0;
  let total = 0;
  for (const group of groups) {
    const rows = [...group.rows].slice(group.rows.length > 1 ? 1 : 0);
    for (const row of rows) {
      const name = `${group.dataset.op} ${row.dataset.format}`.toLowerCase();
      const cells = [...row.cells].slice(1).filter((cell) => !cell.hidden);
      row.hidden = !words.every((word) => name.includes(word)) ||
        !cells.some((cell) => !states.length || states.includes(cell.dataset.state));
      shown += !row.hidden;
    }
    total += rows.length;
    group.hidden = rows.every((row) => row.hidden);
  }
  byId("shown").value = shown < total ? `${shown} of ${total} rows` : "";
  byId("empty").hidden = shown > 0;
  if (words.length || states.length) fold(foldable, false);
  keepStopShown();
}

function address(cell) {
  const { backend, hardware } = headers[cell.cellIndex].dataset;
  const row = cell.parentNode;
  return `#${[row.parentNode.dataset.op, row.dataset.format, backend, hardware].map(encodeURIComponent).join("/")}`;
}

function openCell(cell) {
  const row = cell.parentNode;
  if (!rowShown(row) && row.sectionRowIndex) fold([row.parentNode], false);
  moveStop(cell.firstElementChild);
  stop.focus();
  openDetails(groups.indexOf(row.parentNode), row.sectionRowIndex - 1, cell.cellIndex - 1);
  history.replaceState(null, "", address(cell));
}

function followAddress() {
  const cell = location.hash && [...table.querySelectorAll("td")].find((one) => address(one) === location.hash);
  if (cell) openCell(cell);
}

function neighbour(node, key) {
  const row = node.closest("tr");
  const [rows, buttons] = [shownRows(), shownButtons(row)];
  const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10 };
  if (key in steps) {
    const next = rows[Math.min(Math.max(rows.indexOf(row) + steps[key], 0), rows.length - 1)];
    return next.cells[node.parentNode.cellIndex].querySelector("button") ?? shownButtons(next)[0];
  }
  const at = buttons.indexOf(node);
  return buttons[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: buttons.length - 1 }[key]];
}

table.addEventListener("keydown", (event) => {
  const next = !(event.altKey || event.metaKey) && neighbour(event.target, event.key);
  if (!next) return;
  event.preventDefault();
  moveStop(next);
  next.focus();
});
table.addEventListener("click", (event) => {
  const node = event.target.closest("button");
  if (node?.matches(".cell")) openCell(node.parentNode);
  else if (node) fold([node.closest("tbody")], node.getAttribute("aria-expanded") === "true");
});
for (const chip of chips) {
  chip.addEventListener("click", () => {
    chip.setAttribute("aria-pressed", chip.getAttribute("aria-pressed") !== "true");
    applyFilters();
  });
}
byId("filters").addEventListener("input", applyFilters);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("fold").addEventListener("click", () => fold(foldable, !allFolded()));
dialog.addEventListener("close", () => dialog.open || history.replaceState(null, "", location.href.split("#")[0]));
addEventListener("hashchange", followAddress);

const systemDark = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : systemDark.matches);
const labelTheme = () => (byId("theme").textContent = isDark() ? "Light theme" : "Dark theme");
byId("theme").addEventListener("click", () => {
  root.dataset.theme = isDark() ? "light" : "dark";
  labelTheme();
});
systemDark.addEventListener("change", labelTheme);

byId("filters").hidden = false;
byId("fold").hidden = !foldable.length;
labelTheme();
fold([], false);
followAddress();
