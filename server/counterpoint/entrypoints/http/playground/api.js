// Client for the HTTP API. Paths are relative, so the page works under any URL prefix.

import { getById } from "./dom.js";

const TOP_LOGPROB_COUNT = 12;
const EXPLAINED_CANDIDATE_COUNT = 20;
const SSE_DATA_PREFIX = "data: ";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const getApiKey = () => getById("key").value.trim();
export const getEndpointPath = (body) => (body.messages ? "v1/chat/completions" : "v1/completions");

async function sendRequest(path, options = {}) {
  const apiKey = getApiKey();
  if (/[^ -~]/.test(apiKey)) {
    throw new ApiError("An API key must contain only ASCII characters.", 401);
  }
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The server cannot be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const cause = apiKey ? "The server refused this API key." : "This server needs an API key.";
    throw new ApiError(`${cause} Enter one at the top of the page.`, 401);
  }
  const body = await response.json().catch(() => null); // a proxy's error page is not JSON
  const message = body?.error?.message ?? `The server responded with status ${response.status}.`;
  throw new ApiError(message, response.status);
}

export async function fetchJson(path) {
  const response = await sendRequest(path);
  return response.json();
}

/**
 * Stream a generation and yield one step per token. A step is the token's `explain` entry plus
 * `expertTopTokens` (sorted by descending logprob) and `isEos` (true for the end-of-text token).
 */
export async function* streamSteps(request, signal) {
  const logprobFields = request.messages
    ? { logprobs: true, top_logprobs: TOP_LOGPROB_COUNT }
    : { logprobs: TOP_LOGPROB_COUNT };
  const body = JSON.stringify({
    ...request,
    ...logprobFields,
    contrastive: { ...request.contrastive, explain: EXPLAINED_CANDIDATE_COUNT },
    stream: true,
  });
  const response = await sendRequest(getEndpointPath(request), { method: "POST", body, signal });
  for await (const chunk of parseSseEvents(response)) {
    if (chunk.error) throw new ApiError(chunk.error.message);
    const [{ explain, logprobs, finish_reason }] = chunk.choices;
    for (const [index, explanation] of (explain ?? []).entries()) {
      const isEos = finish_reason === "stop" && index === explain.length - 1;
      yield { ...explanation, expertTopTokens: getExpertTopTokens(logprobs, index), isEos };
    }
  }
}

function getExpertTopTokens(logprobs, index) {
  const entries = logprobs.content
    ? logprobs.content[index].top_logprobs.map(({ token, logprob }) => [token, logprob])
    : Object.entries(logprobs.top_logprobs[index]);
  return entries.map(([token, expert]) => ({ token, expert })).sort((a, b) => b.expert - a.expert);
}

async function* parseSseEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the generation finished.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      if (!event.startsWith(SSE_DATA_PREFIX)) continue;
      const data = event.slice(SSE_DATA_PREFIX.length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
