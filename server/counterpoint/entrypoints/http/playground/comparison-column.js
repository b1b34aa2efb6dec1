// One column of a comparison: a streamed generation, with token highlights and statistics.

import { streamSteps } from "./api.js";
import { createElement, formatPercent } from "./dom.js";

const NGRAM_SIZE = 4; // repetition is the fraction of token n-grams that occurred earlier
const MAX_PROMPT_CHARACTERS = 160; // only the end of a longer prompt is displayed
const BYTE_TOKEN_PATTERN = /^bytes:(\\x[0-9a-f]{2})+$/; // API notation for incomplete UTF-8

let nextTokenElementId = 0;

/** Return true if the expert's top-1 token was neither selected nor the best-scoring candidate. */
export function isOverride({ token, candidates, expertTopTokens: [expertTop] }) {
  return token !== expertTop.token && candidates[0].token !== expertTop.token;
}

export class ComparisonColumn {
  steps = []; // one per generated token, from `streamSteps`
  #tokenElements = [];
  #selectedIndex = -1;
  #seenNgrams = new Set();
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #statsElement = createElement("dl");
  #textElement;
  #onSelect;

  constructor(title, request, onSelect) {
    this.title = title;
    this.request = request;
    this.usesAmateur = request.contrastive.amateur_weight > 0;
    this.#onSelect = onSelect;
    this.#textElement = createElement("div", {
      class: "text", role: "listbox", tabindex: 0, "aria-label": `${title}: tokens`,
    });
    if (request.prompt) {
      const characters = [...request.prompt];
      const ellipsis = characters.length > MAX_PROMPT_CHARACTERS ? "…" : "";
      const prompt = ellipsis + characters.slice(-MAX_PROMPT_CHARACTERS).join("");
      this.#textElement.append(
        createElement("span", { class: "prompt", "aria-hidden": true }, prompt),
      );
    }
    this.#textElement.addEventListener("click", ({ target }) => {
      this.selectToken(this.#tokenElements.indexOf(target.closest(".token")));
    });
    this.#textElement.addEventListener("keydown", (event) => this.#handleKeydown(event));
    const heading = createElement("h3", { class: this.usesAmateur ? "contrast" : "expert" }, title);
    this.element = createElement(
      "section", { class: "column card" }, heading, this.#textElement, this.#statsElement,
    );
    this.#renderStats(0);
  }

  async streamTokens(signal, onStep) {
    const startTime = performance.now();
    this.element.ariaBusy = true;
    try {
      for await (const step of streamSteps(this.request, signal)) {
        if (signal.aborted) return;
        this.#appendToken(step);
        this.#renderStats((1000 * this.steps.length) / (performance.now() - startTime));
        onStep(this, this.steps.length - 1);
      }
    } finally {
      this.element.ariaBusy = false;
    }
  }

  selectToken(index) {
    const tokenElement = this.#tokenElements[index];
    if (!tokenElement) return;
    this.#onSelect(this, this.steps[index]);
    this.#selectedIndex = index;
    tokenElement.ariaSelected = true;
    this.#textElement.setAttribute("aria-activedescendant", tokenElement.id);
  }

  clearSelection() {
    this.#tokenElements[this.#selectedIndex]?.removeAttribute("aria-selected");
  }

  #appendToken(step) {
    const text = step.isEos
      ? "end"
      : this.#decoder.decode(getTokenBytes(step.token), { stream: true });
    // Keep a leading space outside the highlighted span. Otherwise a line wrap at that space
    // leaves a highlighted fragment at the end of the previous line.
    const [, leadingSpace, word] = text.match(/^( ?)(.+)$/s) ?? ["", "", ""];
    const tokenElement = createElement(
      "span",
      { id: `token-${nextTokenElementId++}`, class: "token", role: "option" },
      leadingSpace,
      createElement("span", {}, word),
    );
    tokenElement.classList.toggle("eos", step.isEos);
    tokenElement.classList.toggle("newline", text.startsWith("\n"));
    tokenElement.classList.toggle("override", isOverride(step));
    this.steps.push(step);
    this.#tokenElements.push(tokenElement);
    this.#textElement.append(tokenElement);
    this.#markRepeatedNgram();
  }

  #markRepeatedNgram() {
    if (this.steps.length < NGRAM_SIZE) return;
    const ngram = JSON.stringify(this.steps.slice(-NGRAM_SIZE).map(({ token }) => token));
    if (this.#seenNgrams.has(ngram)) {
      for (const element of this.#tokenElements.slice(-NGRAM_SIZE)) element.classList.add("repeated");
    }
    this.#seenNgrams.add(ngram);
  }

  #renderStats(tokensPerSecond) {
    const ngramCount = this.steps.length - NGRAM_SIZE + 1;
    const stats = {
      repeated: formatPercent(ngramCount > 0 ? 1 - this.#seenNgrams.size / ngramCount : 0),
      ...(this.usesAmateur && { overrides: this.steps.filter(isOverride).length }),
      "tokens/s": tokensPerSecond.toFixed(1),
    };
    this.#statsElement.replaceChildren(...Object.entries(stats).map(([name, value]) =>
      createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value))));
  }

  #handleKeydown(event) {
    const currentIndex = this.#selectedIndex;
    const targetIndex = {
      ArrowLeft: Math.max(currentIndex - 1, 0),
      ArrowRight: currentIndex + 1,
      ArrowUp: this.steps.findLastIndex((step, index) => index < currentIndex && isOverride(step)),
      ArrowDown: this.steps.findIndex((step, index) => index > currentIndex && isOverride(step)),
      Home: 0,
      End: this.steps.length - 1,
    }[event.key];
    if (!this.#tokenElements[targetIndex] || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.selectToken(targetIndex);
    this.#tokenElements[targetIndex].scrollIntoView({ block: "nearest" });
  }
}

function getTokenBytes(token) {
  if (!BYTE_TOKEN_PATTERN.test(token)) return new TextEncoder().encode(token);
  return Uint8Array.from(token.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}
