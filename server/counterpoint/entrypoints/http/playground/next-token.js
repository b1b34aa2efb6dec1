// The next token's distribution after each sampling stage. Each stage is one API request.

import { streamSteps } from "./api.js";
import { MAX_DISPLAYED_CANDIDATES } from "./candidates.js";
import { createBarCell, createElement, createTable, createTokenLabel } from "./dom.js";

const findCandidate = (candidates, token) => candidates.find((entry) => entry.token === token);

async function fetchCandidates(request, signal) {
  let candidates = [];
  for await (const step of streamSteps({ ...request, max_tokens: 1 }, signal)) {
    candidates = step.candidates;
  }
  return candidates.slice(0, MAX_DISPLAYED_CANDIDATES);
}

export async function renderNextToken(request, signal) {
  const { temperature, top_k, top_p } = request;
  // Each entry is [heading, request fields that disable the later stages].
  const stages = [
    ["Contrast", { temperature: 1, top_k: 0, top_p: 1 }],
    [`Temp. ${temperature}`, { top_k: 0, top_p: 1 }],
    [`Top-k ${top_k > 0 ? top_k : "off"}`, { top_p: 1 }],
    [`Top-p ${top_p < 1 ? top_p : "off"}`, {}],
  ];
  const candidatesByStage = await Promise.all(
    stages.map(([, fields]) => fetchCandidates({ ...request, ...fields }, signal)),
  );
  // Keep the tokens that every stage lists. The lists can differ, because each includes its own
  // request's sampled token, however low that ranks.
  const commonCandidates = candidatesByStage[0].filter(
    ({ token }) => candidatesByStage.every((candidates) => findCandidate(candidates, token)),
  );
  const maxProbability = Math.max(
    ...commonCandidates.map(({ expert }) => Math.exp(expert)),
    ...candidatesByStage.map(([best]) => best.probability),
  );
  const rows = commonCandidates.map(({ token, expert }) => {
    const probabilities = candidatesByStage.map(
      (candidates) => findCandidate(candidates, token).probability,
    );
    return createElement(
      "tr",
      { class: probabilities.at(-1) ? "" : "implausible" },
      createElement("th", { scope: "row" }, createTokenLabel(token)),
      createBarCell("expert", Math.exp(expert), maxProbability),
      ...probabilities.map((probability) => createBarCell("contrast", probability, maxProbability)),
    );
  });
  const hint = temperature
    ? "The last column is the sampling probability."
    : "Temperature 0 leaves one token: raise it, or select a preset, to see top-k and top-p.";
  const stageColumns = stages.map(([heading]) => ["contrast", heading]);
  return [
    createElement("h3", {}, "The next token, stage by stage"),
    createElement("p", {}, `Each stage transforms the previous column. ${hint}`),
    createTable([["", "Token"], ["expert", "Expert"], ...stageColumns], rows),
  ];
}
