// The list of cases in a cell's panel.

const PAGE = 50;
const STATE_OF = {
  failed: "failed", crashed: "failed", timeout: "failed", known_failure: "known_failure",
  unexpected_pass: "known_failure", error: "not_run", not_run: "not_run", passed: "passed",
  gated: "gated", unavailable: "not_run", unsupported: "unsupported",
};
const WORST_FIRST = Object.keys(STATE_OF);
const CASE_TEXTS = ["id", "method", "status", "check", "message", "behaviour", "replay", "reason", "unobserved", "map"];

const spoken = (status) => status.replaceAll("_", " ");

function casesOf(cells, strings) {
  const cases = cells.flatMap((cell) => cell.cases).map(([share, error, seed, ...texts]) => {
    const one = { share, error, seed };
    CASE_TEXTS.forEach((name, index) => (one[name] = strings[texts[index]]));
    one.rank = WORST_FIRST.indexOf(one.status);
    return one;
  });
  return cases.sort((a, b) => a.rank - b.rank || (b.share ?? 1e300) - (a.share ?? 1e300));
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
  const facts = [spoken(one.status), one.check && `check: ${one.check}`,
    one.error !== null && `relative error ${scientific(one.error)}`,
    one.method && `seed ${one.seed}`, one.unobserved && `not observed: ${one.unobserved}`];
  return html("div", {},
    html("p", { class: "soft" }, facts.filter(Boolean).join(" · ")),
    one.reason && !one.message?.includes(one.reason) && html("p", {}, "Known: ", linked(one.reason)),
    one.message && html("pre", {}, linked(one.message)),
    one.behaviour && html("p", {}, `Behaviour: ${one.behaviour}`),
    one.map && errorMap(one.map),
    one.replay && replay(one.replay));
}

function caseRow(one) {
  const state = STATE_OF[one.status];
  const measured = one.share !== null;
  const share = html("span", { class: "share" },
    measured ? `${percent(one.share)} of limit` : spoken(one.status),
    measured && html("span", { class: "meter" }, html("i", { style: `width:${100 * Math.min(one.share, 1)}%` })));
  const status = measured && html("span", { class: "unseen" }, `, ${spoken(one.status)}, `);
  const method = one.method && html("small", { class: "method" }, ` ${one.method}`);
  const row = html("details", { class: `case ${state}` },
    html("summary", {}, icon(state), html("code", {}, one.id, method, status), share));
  row.addEventListener("toggle", () => row.append(caseBody(one)), { once: true });
  return row;
}

function caseList(cases) {
  if (!cases.length) return [];
  const label = "Filter cases by id, method, status or message";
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
      one.text ??= `${one.id} ${one.method} ${spoken(one.status)} ${one.status} ${one.message}`.toLowerCase();
      return words.every((word) => one.text.includes(word));
    });
    list.replaceChildren();
    extend();
  });
  extend().open = cases[0].rank < WORST_FIRST.indexOf("passed");
  return [html("h3", {}, `Cases (${commas(cases.length)}), worst first`), search, list, more];
}
