// Elements and figures for the other scripts. Text from results only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const commas = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${commas(count)} ${noun}${count === 1 ? "" : "s"}`;

function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  if (share > 1 && share < 1.005) return ">100%";
  return `${share < 1000 ? commas(Math.round(100 * share)) : (100 * share).toExponential(1)}%`;
}

const scientific = (number) => (number ? number.toExponential(1) : "0");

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

function grid(kind, headings, rows) {
  const row = (tag, texts) => html("tr", {}, texts.map((text) => html(tag, {}, text || "–")));
  return html("div", { class: "wide" },
    html("table", { class: `grid ${kind}` }, row("th", headings), rows.map((texts) => row("td", texts))));
}

// A web address, or in brackets the path of a Markdown file, as a known failure cites its finding.
const CITATION = /(https?:\/\/[^\s<>"()]*[^\s<>"().,;:]|(?<=\()\w[\w./-]*\.md(?:#[\w-]+)?(?=\)))/;
const cited = (target) => (target.includes("://") ? "" : document.body.dataset.base) + target;
const linked = (text) => text.split(CITATION).map((part, index) =>
  (index % 2 ? html("a", { href: cited(part), target: "_blank", rel: "noreferrer" }, part) : part));
