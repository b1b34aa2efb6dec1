// Entry point: registers the event handlers, starts generations and renders the selected view.

import { fetchJson } from "./api.js";
import { renderCandidates } from "./candidates.js";
import { ComparisonColumn, isOverride } from "./comparison-column.js";
import {
  buildControls, getRadioValue, populatePresetMenu, readAlphas, readRequest,
} from "./controls.js";
import { getById } from "./dom.js";
import { renderNextToken } from "./next-token.js";
import { formatCurlSnippet, formatPythonSnippet } from "./snippets.js";

const DEBOUNCE_MS = 250; // holding an arrow key on a slider fires many change events
// Used instead of `contrastive: false`, which cannot be combined with `explain`.
const EXPERT_ONLY_PARAMS = { alpha: 0, amateur_weight: 0 };
const SNIPPET_FORMATTERS = { curl: formatCurlSnippet, python: formatPythonSnippet };

let modelName; // undefined until loadModelInfo succeeds
let abortController = new AbortController();
let debounceTimer;

/** Replace the children of the element `id`, and hide it if `children` is empty. */
function setContent(id, children) {
  getById(id).replaceChildren(...children);
  getById(id).hidden = !children.length;
}

function showError(error) {
  setContent("error", [error.message]);
  if (error.status === 401) getById("key").focus();
}

function setBusy(isBusy) {
  if (!isBusy && document.activeElement === getById("stop")) getById("generate").focus();
  getById("stop").disabled = !isBusy;
  getById("results").ariaBusy = isBusy;
}

async function loadModelInfo() {
  const [models, tokenizer] = await Promise.all([
    fetchJson("v1/models"),
    fetchJson("tokenizer_info"),
  ]);
  modelName = models.data[0].id;
  getById("model").textContent = modelName;
  getById("mode").hidden = !tokenizer.chat_template;
}

function stopGeneration() {
  clearTimeout(debounceTimer);
  abortController.abort();
  setBusy(false);
}

async function startGeneration() {
  stopGeneration();
  abortController = new AbortController();
  const { signal } = abortController;
  const view = getRadioValue("view");
  getById("sweep").hidden = view !== "sweep";
  setContent("error", []);
  setBusy(true);
  try {
    if (!modelName) await loadModelInfo();
    signal.throwIfAborted();
    const showView = view === "next" ? showNextTokenView : showComparisonView;
    await showView(readRequest(), signal);
  } catch (error) {
    if (signal.aborted) return;
    abortController.abort();
    showError(error);
  }
  if (abortController.signal === signal) setBusy(false);
}

function scheduleGeneration() {
  stopGeneration();
  setBusy(true);
  debounceTimer = setTimeout(startGeneration, DEBOUNCE_MS);
}

async function showNextTokenView(request, signal) {
  setContent("columns", []);
  getById("legend").hidden = true;
  const children = await renderNextToken(request, signal);
  if (!signal.aborted) setContent("details", children);
}

async function showComparisonView(request, signal) {
  const columnConfigs = getRadioValue("view") === "sweep"
    ? readAlphas().map((alpha) => [`Alpha ${alpha}`, { ...request.contrastive, alpha }])
    : [["Expert alone", EXPERT_ONLY_PARAMS], ["With contrast", request.contrastive]];
  let selectedColumn;
  const onSelect = (column, step) => {
    selectedColumn?.clearSelection();
    selectedColumn = column;
    setContent("details", renderCandidates(column, step));
  };
  // Select the first token that overrides the expert's top-1 token, unless one is already selected.
  const onStep = (column, index) => {
    if (!selectedColumn && isOverride(column.steps[index])) column.selectToken(index);
  };
  const columns = columnConfigs.map(
    ([title, contrastive]) => new ComparisonColumn(title, { ...request, contrastive }, onSelect),
  );
  setContent("columns", columns.map((column) => column.element));
  setContent("details", []);
  getById("legend").hidden = false;
  await Promise.all(columns.map((column) => column.streamTokens(signal, onStep)));
}

async function copySnippet(language) {
  if (!modelName) await loadModelInfo();
  const code = SNIPPET_FORMATTERS[language](readRequest(), modelName);
  getById("snippet").querySelector("pre").textContent = code;
  try {
    await navigator.clipboard.writeText(code);
    getById("copy-status").textContent = "Copied to the clipboard.";
  } catch {
    // The Clipboard API is available only in secure contexts (HTTPS and localhost).
    getById("copy-status").textContent = "Select the code to copy it.";
  }
  getById("snippet").showModal();
}

buildControls();
getById("settings").open = matchMedia("(min-width: 60rem)").matches;
getById("stop").addEventListener("click", stopGeneration);
for (const id of ["controls", "view", "mode", "alphas", "key"]) {
  getById(id).addEventListener("change", scheduleGeneration);
}
for (const id of ["prompt-form", "key-form", "controls"]) {
  getById(id).addEventListener("submit", (event) => {
    event.preventDefault();
    startGeneration();
  });
}
for (const button of document.querySelectorAll("[data-language]")) {
  button.addEventListener("click", () => copySnippet(button.dataset.language).catch(showError));
}
document.addEventListener("keydown", (event) => {
  if (getById("snippet").open) return;
  if (event.key === "Escape") stopGeneration();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) startGeneration();
});
fetchJson("playground/presets.json").then(populatePresetMenu, showError);
startGeneration();
