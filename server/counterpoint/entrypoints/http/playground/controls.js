// The settings panel: creates the inputs, and reads them into a request body.

import { createElement, getById } from "./dom.js";

// Keys are API field names. `slider` is [min, max, step] of the range input. The number input
// accepts values outside that range, and the server validates them.
const CONTRASTIVE_CONTROLS = {
  alpha: {
    label: "Alpha", value: 0.1, slider: [0, 1, 0.01],
    hint: "Plausibility threshold, as a fraction of the top-1 probability. Lower admits more tokens.",
  },
  amateur_weight: {
    label: "Amateur weight", value: 1, slider: [0, 2, 0.01],
    hint: "Penalty on tokens the amateur predicts.",
  },
  base_weight: { label: "Expert weight", value: 1, slider: [0.1, 3, 0.05] },
};
const SAMPLING_CONTROLS = {
  temperature: {
    label: "Temperature", value: 0, slider: [0, 2, 0.05], hint: "0 always takes the best score.",
  },
  top_k: { label: "Top-k", value: 0, slider: [0, 50, 1], hint: "0 is off." },
  top_p: { label: "Top-p", value: 1, slider: [0.05, 1, 0.01] },
  max_tokens: { label: "Tokens", value: 64, slider: [8, 512, 8] },
  seed: { label: "Seed", value: 1 },
};
const API_SAMPLING_DEFAULTS = { temperature: 1, top_k: 0, top_p: 1 }; // for fields a preset omits
const AMATEUR_WEIGHT_BY_MODE = { text: 1, chat: 0.1 };
const MAX_ALPHAS = 4;

export const getRadioValue = (name) => getById("prompt-form").elements[name].value;

export function buildControls() {
  const groups = { contrast: CONTRASTIVE_CONTROLS, sampling: SAMPLING_CONTROLS };
  for (const [fieldsetId, controls] of Object.entries(groups)) {
    const rows = Object.entries(controls).map(([name, config]) => createControl(name, config));
    getById(fieldsetId).append(...rows);
  }
  getById("mode").addEventListener("change", () => {
    setControlValue("amateur_weight", AMATEUR_WEIGHT_BY_MODE[getRadioValue("mode")]);
  });
}

export function populatePresetMenu(presets) {
  const menu = getById("preset");
  menu.append(...Object.keys(presets).map((name) => createElement("option", {}, name)));
  menu.addEventListener("change", () => {
    if (!menu.value) return;
    const values = { ...API_SAMPLING_DEFAULTS, ...presets[menu.value] };
    for (const [name, value] of Object.entries(values)) setControlValue(name, value);
  });
}

function createControl(name, { label, value, slider, hint }) {
  const labelElement = createElement("label", { for: name }, label);
  const numberInput = createElement("input", { id: name, type: "number", step: "any", value });
  const row = createElement("div", { class: "control" }, labelElement, numberInput);
  if (slider) {
    const [min, max, step] = slider;
    const rangeInput = createElement("input", { type: "range", min, max, step, value });
    rangeInput.ariaLabel = `${label} slider`;
    row.append(rangeInput);
  }
  if (hint) row.append(createElement("small", {}, hint));
  row.addEventListener("input", ({ target }) => {
    setControlValue(name, target.value, target);
    if (name in API_SAMPLING_DEFAULTS) getById("preset").value = "";
  });
  return row;
}

/** Set the number and range inputs of a control, except `sourceInput`, which the user is editing. */
function setControlValue(name, value, sourceInput) {
  for (const input of getById(name).parentElement.querySelectorAll("input")) {
    if (input !== sourceInput) input.value = value;
  }
}

function readControlValues(controls) {
  return Object.fromEntries(Object.entries(controls).map(([name, { label }]) => {
    const value = getById(name).valueAsNumber;
    if (Number.isNaN(value)) throw new Error(`${label} needs a number.`);
    return [name, value];
  }));
}

export function readRequest() {
  const text = getById("prompt").value;
  const isChat = getRadioValue("mode") === "chat";
  return {
    ...(isChat ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
    ...readControlValues(SAMPLING_CONTROLS),
    contrastive: readControlValues(CONTRASTIVE_CONTROLS),
  };
}

export function readAlphas() {
  const alphas = getById("alphas").value.split(/[\s,]+/).filter(Boolean).map(Number);
  const allInRange = alphas.every((alpha) => alpha >= 0 && alpha <= 1);
  if (!alphas.length || alphas.length > MAX_ALPHAS || !allInRange) {
    throw new Error(`Enter 1 to ${MAX_ALPHAS} alphas from 0 to 1, such as 0.02, 0.1, 0.5.`);
  }
  return alphas;
}
