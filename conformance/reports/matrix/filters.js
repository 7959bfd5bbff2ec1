// Filters: which rows and columns are shown, and the counts of what is.

const CHOICES = ["backend", "hardware"];
const chips = [...document.querySelectorAll(".chip")];
const columns = headers.slice(1);
const views = [...byId("views").children];
const firstView = document.body.dataset.view;
const isPressed = (chip) => chip.getAttribute("aria-pressed") === "true";

function readControls() {
  const states = chips.filter(isPressed).map((chip) => chip.dataset.state);
  const { view } = document.body.dataset;
  const typed = Object.fromEntries(["search", ...CHOICES].map((key) => [key, byId(key).value]));
  return { by: view === firstView ? "" : view, ...typed, state: states.join(",") };
}

function setView(view) {
  document.body.dataset.view = view;
  for (const node of views) node.setAttribute("aria-pressed", node.value === view);
}

// Gives the filters that these results have no choice for.
function setControls(filters) {
  const states = (filters.state ?? "").split(",").filter(Boolean);
  const lacking = states.filter((state) => !chips.some((chip) => chip.dataset.state === state)).map((state) => `state ${state}`);
  const view = groupsOf(filters.by).length ? filters.by : firstView;
  if (filters.by && filters.by !== view) lacking.push(`view by ${filters.by}`);
  setView(view);
  for (const chip of chips) chip.setAttribute("aria-pressed", states.includes(chip.dataset.state));
  if (byId("search").value !== (filters.search ?? "")) byId("search").value = filters.search ?? "";
  for (const key of CHOICES) {
    byId(key).value = filters[key] ?? "";
    if (byId(key).selectedIndex >= 0) continue;
    byId(key).value = "";
    lacking.push(`${key} ${filters[key]}`);
  }
  return lacking;
}

// A float format also goes by its width: e4m3fn is fp8.
function rowText(row) {
  const name = `${row.parentNode.dataset.op} ${row.dataset.format || "default"}`.toLowerCase();
  const [, exponent, mantissa] = name.match(/e(\d)m([1-9])/) ?? [];
  const bits = 1 + Number(exponent) + Number(mantissa);
  return bits ? `${name} fp${bits} float${bits}` : name;
}
const rowTexts = new Map(groups.flatMap(formatRows).map((row) => [row, rowText(row)]));

// A word is for the rows if any has it. The others choose columns: any backend named, on the hardware named.
function searchFor(text, rows) {
  const words = text.toLowerCase().split(/[\s/,]+/).filter(Boolean);
  const has = (column, key) => (word) => column.dataset[key].toLowerCase().includes(word);
  const ofRows = words.filter((word) => rows.some((row) => rowTexts.get(row).includes(word)));
  const ofBackends = words.filter((word) => !ofRows.includes(word) && columns.some((column) => has(column, "backend")(word)));
  const ofHardware = words.filter((word) => !ofRows.includes(word) && !ofBackends.includes(word));
  return {
    row: (row) => ofRows.every((word) => rowTexts.get(row).includes(word)),
    column: (column) => (!ofBackends.length || ofBackends.some(has(column, "backend"))) && ofHardware.every(has(column, "hardware")),
  };
}

const shownCells = (row) => [...row.cells].slice(1).filter((cell) => !cell.hidden);
const inState = (cells, state) => cells.filter((cell) => cell.dataset.state === state).length;

// An op's own cells speak of all its formats, so they are left out while some are.
function narrow(group) {
  const rows = formatRows(group);
  const shown = rows.filter((row) => !row.hidden).length;
  group.hidden = !shown;
  if (rows.length === 1) return;
  const narrowed = group.classList.toggle("narrowed", shown < rows.length);
  for (const node of group.rows[0].querySelectorAll("button")) node.disabled = narrowed;
  group.querySelector(".toggle small").textContent = narrowed ? `${shown} of ${rows.length}` : rows.length;
}

// A chip counts among the rows that the search finds, so that pressing one leaves the others their counts.
function recount(rows, found, shown) {
  const [foundCells, cells] = [found.flatMap(shownCells), shown.flatMap(shownCells)];
  for (const chip of chips) chip.querySelector("b").textContent = commas(inState(foundCells, chip.dataset.state));
  const ops = groups.filter((group) => !group.hidden).length;
  byId("ops").textContent = ops;
  byId("ops").previousSibling.textContent = ops === 1 ? "op" : "ops";
  for (const total of document.querySelectorAll("[data-total]")) {
    total.textContent = commas(cells.reduce((sum, cell) => sum + Number(cell.dataset[total.dataset.total] ?? 0), 0));
  }
  for (const column of columns) {
    const own = shown.map((row) => row.cells[column.cellIndex]);
    for (const part of column.querySelectorAll(".bar i")) {
      part.style.flexGrow = inState(own, part.className);
      part.hidden = !inState(own, part.className);
    }
  }
  byId("shown").value = shown.length < rows.length ? `${shown.length} of ${rows.length} rows` : "";
  byId("empty").hidden = shown.length > 0;
}

let applied = null;
function applyFilters() {
  const filters = readControls();
  if (applied === JSON.stringify(filters)) return;
  applied = JSON.stringify(filters);
  const rows = groupsOf(document.body.dataset.view).flatMap(formatRows);
  const search = searchFor(filters.search, rows);
  const chosen = (column) => search.column(column) && CHOICES.every((key) => !filters[key] || filters[key] === column.dataset[key]);
  const hidden = [false, ...columns.map((column) => !chosen(column))];
  for (const row of table.rows) [...row.cells].forEach((cell, index) => (cell.hidden = hidden[index]));
  const wanted = (cell) => !filters.state || filters.state.split(",").includes(cell.dataset.state);
  const found = rows.filter(search.row);
  const shown = found.filter((row) => shownCells(row).some(wanted));
  for (const row of rowTexts.keys()) row.hidden = !shown.includes(row);
  groups.forEach(narrow);
  recount(rows, found, shown);
  if (filters.search.trim() || filters.state) fold(foldable, false);
  keepStopShown();
}

for (const chip of chips) {
  chip.addEventListener("click", () => {
    chip.setAttribute("aria-pressed", !isPressed(chip));
    visit();
  });
}
for (const node of views) {
  node.addEventListener("click", () => {
    if (isPressed(node)) return;
    setView(node.value);
    visit();
  });
}
byId("filters").addEventListener("input", (event) => visit({ typing: event.target === byId("search") }));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").hidden = false;
