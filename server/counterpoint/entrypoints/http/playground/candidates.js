// The candidate table for one generated token, split at the plausibility threshold.
// A `step` is one generated token with its candidates, as `streamSteps` yields it.

import { isOverride } from "./comparison-column.js";
import {
  createBarCell, createElement, createTable, createTokenLabel, formatPercent,
} from "./dom.js";

export const MAX_DISPLAYED_CANDIDATES = 10;
const MAX_IMPLAUSIBLE_TOKENS = 2; // rows shown below the plausibility threshold

const toProbability = (logprob) => (logprob == null ? undefined : Math.exp(logprob));

export function renderCandidates(column, step) {
  const { alpha } = column.request.contrastive;
  const [expertTop] = step.expertTopTokens;
  const threshold = alpha * toProbability(expertTop.expert);
  const candidateTokens = new Set(step.candidates.map(({ token }) => token));
  const nonCandidates = step.expertTopTokens.filter(({ token }) => !candidateTokens.has(token));
  const isDisplayed = ({ token }, rank) =>
    rank < MAX_DISPLAYED_CANDIDATES || [step.token, expertTop.token].includes(token);
  const plausible = step.candidates.filter(isDisplayed);
  // With many plausible tokens, the expert's top-1 token can score too low to be in `candidates`.
  if (nonCandidates.includes(expertTop)) plausible.unshift(expertTop);
  plausible.sort((a, b) => b.expert - a.expert);
  const implausible = nonCandidates
    .filter(({ expert }) => toProbability(expert) < threshold)
    .slice(0, MAX_IMPLAUSIBLE_TOKENS);

  const maxProbability = Math.max(...plausible.flatMap(
    ({ expert, amateur }) => [toProbability(expert), toProbability(amateur) ?? 0],
  ));
  const createRow = ({ token, expert, amateur, score, probability }, className) => createElement(
    "tr",
    { class: token === step.token ? "chosen" : className },
    createElement("th", { scope: "row" }, createTokenLabel(token)),
    createBarCell("expert", toProbability(expert), maxProbability),
    ...(column.usesAmateur ? [createBarCell("amateur", toProbability(amateur), maxProbability)] : []),
    createElement("td", { class: "score" }, score?.toFixed(2) ?? "–"),
    createBarCell("contrast", probability),
  );
  const tableColumns = [
    ["", "Token"],
    ["expert", "Expert"],
    ...(column.usesAmateur ? [["amateur", "Amateur"]] : []),
    ["score", "Score"],
    ["contrast", "Sampling prob."],
  ];
  const rows = plausible.map((candidate) => createRow(candidate, ""));
  if (alpha > 0) {
    const suffix = step.plausible > plausible.length ? `, ${plausible.length} shown` : "";
    const caption = `Threshold ${formatPercent(threshold)}, alpha × the top-1 probability: `
      + `${step.plausible} plausible${suffix}`;
    const captionCell = createElement("td", { colspan: tableColumns.length }, caption);
    rows.push(createElement("tr", { class: "threshold" }, captionCell));
    for (const entry of implausible) rows.push(createRow({ ...entry, probability: 0 }, "implausible"));
  }
  const table = createTable(tableColumns, rows);
  table.style.setProperty("--threshold-fraction", threshold / maxProbability);
  table.classList.toggle("has-threshold", alpha > 0);
  return [
    createElement("h3", {}, "Why ", createTokenLabel(step.token), "?"),
    createElement("p", {}, ...describeSelection(column, step)),
    table,
  ];
}

/** Return the nodes of a sentence that explains why `step.token` was selected. */
function describeSelection(column, step) {
  const [expertTop] = step.expertTopTokens;
  const [best] = step.candidates;
  if (step.plausible === 1) {
    return ["It was the only plausible token, so the amateur had no effect."];
  }
  if (step.token !== best.token) {
    return [createTokenLabel(best.token), " scored best, but this token was sampled."];
  }
  if (!isOverride(step)) {
    const suffix = column.usesAmateur ? ", and it scored best against the amateur too" : "";
    return [`It was the expert’s top-1 token${suffix}.`];
  }
  const ratio = Math.exp(best.expert - best.amateur);
  const ratioText = ratio.toLocaleString("en", { maximumSignificantDigits: 2 });
  return [
    "The expert’s top-1 token was ", createTokenLabel(expertTop.token),
    ", but ", createTokenLabel(best.token),
    ` scored best: the expert finds it ${ratioText} times as likely as the amateur does.`,
  ];
}
