// DOM helpers. String children become text nodes, so model output is never parsed as HTML.

export const getById = (id) => document.getElementById(id);

export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.001) return "<0.1%";
  // Show one decimal below 10%. From 0.0995, the value would round to "10.0%".
  const decimalCount = fraction > 0 && fraction < 0.0995 ? 1 : 0;
  return `${(100 * fraction).toFixed(decimalCount)}%`;
}

/** Create a `<code>` element that shows `token` with its whitespace replaced by visible symbols. */
export function createTokenLabel(token) {
  const text = token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return createElement("code", {}, text);
}

/** Create a table cell that shows `probability` as a bar. `maxProbability` fills the bar. */
export function createBarCell(className, probability, maxProbability = 1) {
  if (probability === undefined) return createElement("td", { class: "muted" }, "–");
  const track = createElement("span", { class: "track" });
  track.style.setProperty("--fill-fraction", probability / maxProbability);
  const label = createElement("span", { class: "bar-label" }, formatPercent(probability));
  return createElement("td", {}, createElement("div", { class: `bar ${className}` }, track, label));
}

/** Create a table. `columns` holds [className, heading] pairs, and `rows` holds `<tr>` elements. */
export function createTable(columns, rows) {
  const headerCells = columns.map(
    ([className, heading]) => createElement("th", { class: className, scope: "col" }, heading),
  );
  const header = createElement("thead", {}, createElement("tr", {}, ...headerCells));
  return createElement("table", {}, header, createElement("tbody", {}, ...rows));
}
