// What the server offers now. It can be restarted with other models at any time, so the list is read again and again.

import { ApiError, listModels } from "./api.js";

const POLL_MS = 15_000;
const RECONNECT_MS = 3000;

/** @type {import("./api.js").Model[]} Those that can chat. */
export let available = [];
/** @type {ApiError | null} Why the list may be out of date. */
export let failure = null;
export let hasAnswered = false;

export const changes = new EventTarget();
let requests = 0;
let latest = Promise.resolve();
let timer = 0;

export function refresh() {
  latest = read(++requests);
  return latest;
}

/**
 * @param {number} request
 * @returns {Promise<void>}
 */
async function read(request) {
  const result = await listModels().catch((error) =>
    error instanceof ApiError ? error : new ApiError({ code: "unreachable" }),
  );
  if (request !== requests) return latest;
  if (result instanceof ApiError) {
    failure = result;
  } else {
    available = result.filter((model) => model.features.includes("chat"));
    hasAnswered = true;
    failure = null;
  }
  clearTimeout(timer);
  // A wrong key does not get better by itself.
  if (failure?.code !== "invalid_api_key") timer = setTimeout(refreshIfSeen, failure ? RECONNECT_MS : POLL_MS);
  changes.dispatchEvent(new Event("change"));
}

function refreshIfSeen() {
  if (!document.hidden) void refresh();
}

/**
 * The model that a message goes to: the chosen one if it is served, or else one that is ready.
 * @param {import("./conversations.js").Settings} settings
 */
export function chosen(settings) {
  const wanted = available.find((model) => model.id === settings.model);
  return wanted ?? available.find((model) => model.loaded) ?? available[0];
}

/**
 * @param {import("./api.js").Model | undefined} model
 * @param {"vision" | "reasoning"} feature
 */
export const can = (model, feature) => model?.features.includes(feature) ?? false;

document.addEventListener("visibilitychange", refreshIfSeen);
addEventListener("focus", refreshIfSeen);
addEventListener("online", refreshIfSeen);
