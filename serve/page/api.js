// Every request to the server.

import { keyHeader } from "./key.js";

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {boolean} loaded
 * @property {number | null} max_model_len
 * @property {boolean} thinks_by_default
 * @property {string[]} features
 * @property {import("./conversations.js").Sampling | null} default_settings
 */
/**
 * @typedef {object} Timings
 * @property {number} cache_n
 * @property {number} prompt_n
 * @property {number | null} predicted_per_second
 * @property {number} draft_n
 * @property {number} draft_n_accepted
 */
/**
 * @typedef {object} Chunk
 * @property {{ delta: { content?: string, reasoning_content?: string }, finish_reason?: string }[]} choices
 * @property {{ completion_tokens: number, total_tokens: number }} [usage]
 * @property {Timings} [timings]
 */
/**
 * @typedef {object} Rendered
 * @property {string} settled The HTML of the blocks that more text would not change.
 * @property {number} settled_length How much of the text they took.
 * @property {string} rest The HTML of the other blocks.
 * @property {boolean} highlighted False if asking again would highlight more.
 */

const QUICK_REQUEST_MS = 15_000;
/** The server sends something every 15 seconds, and a network can vanish without closing the connection. */
const SILENCE_MS = 120_000;

/** Besides the server's codes there are `unreachable`, `connection_lost` and `unknown`. */
export class ApiError extends Error {
  /** @param {{ code?: string, message?: string, param?: string }} error */
  constructor({ code, message, param }) {
    super(message);
    this.code = code ?? "unknown";
    this.field = param ?? "";
  }
}

/**
 * @param {string} path Relative, so that a proxy can put the page under any path.
 * @param {AbortSignal} signal
 * @param {object} [request]
 */
async function call(path, signal, request) {
  const headers = { "Content-Type": "application/json", ...keyHeader() };
  const options = request ? { method: "POST", body: JSON.stringify(request) } : {};
  const response = await fetch(path, { headers, signal, ...options }).catch(() => {
    throw new ApiError({ code: "unreachable" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (body?.error?.code) throw new ApiError(body.error);
  // A proxy has answered.
  if ([502, 503, 504].includes(response.status)) throw new ApiError({ code: "unreachable" });
  if (response.status === 413) throw new ApiError({ code: "request_too_large" });
  throw new ApiError({ message: `The answer had the status ${response.status}.` });
}

/** @returns {Promise<Model[]>} */
export async function listModels() {
  const response = await call("v1/models", AbortSignal.timeout(QUICK_REQUEST_MS));
  return (await response.json()).data;
}

/**
 * @param {string} text
 * @returns {Promise<Rendered>}
 */
export async function renderMarkdown(text) {
  const response = await call("page/markdown", AbortSignal.timeout(QUICK_REQUEST_MS), { text: text.toWellFormed() });
  return response.json();
}

/**
 * Resolves once the server has taken the request, and so has loaded the model.
 * @param {object} request
 * @param {AbortSignal} signal
 */
export async function startReply(request, signal) {
  const streamed = { ...request, stream: true, stream_options: { continuous_usage_stats: true } };
  return chunks(await call("v1/chat/completions", signal, streamed));
}

/**
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>}
 */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const watchdog = setTimeout(() => reader?.cancel(), SILENCE_MS);
    const piece = await reader?.read().catch(() => null);
    clearTimeout(watchdog);
    if (!piece || piece.done) throw new ApiError({ code: "connection_lost" });
    const lines = (unread + piece.value).split(/\r?\n/);
    unread = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
