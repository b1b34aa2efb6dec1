// Formats the current request as code. A snippet reads the API key from an environment variable
// and never contains its value.

import { getApiKey, getEndpointPath } from "./api.js";

const API_KEY_VARIABLE = "COUNTERPOINT_API_KEY";

const toAbsoluteUrl = (path) => new URL(path, location.origin + location.pathname).href;
const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function formatCurlSnippet(request) {
  return [
    `curl ${quoteForShell(toAbsoluteUrl(getEndpointPath(request)))}`,
    "-H 'Content-Type: application/json'",
    ...(getApiKey() ? [`-H "Authorization: Bearer $${API_KEY_VARIABLE}"`] : []),
    `-d ${quoteForShell(JSON.stringify(request, null, 2))}`,
  ].join(" \\\n  ");
}

export function formatPythonSnippet({ top_k, contrastive, ...openaiFields }, model) {
  // JSON strings, numbers, arrays and objects are also valid Python literals.
  const fields = Object.entries({ model, ...openaiFields, extra_body: { top_k, contrastive } });
  const keyExpression = getApiKey() ? `os.environ["${API_KEY_VARIABLE}"]` : '"unused"';
  const isChat = Boolean(openaiFields.messages);
  return [
    ...(getApiKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(toAbsoluteUrl("v1"))}, api_key=${keyExpression})`,
    `response = client.${isChat ? "chat." : ""}completions.create(`,
    ...fields.map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    `print(response.choices[0].${isChat ? "message.content" : "text"})`,
  ].join("\n");
}
