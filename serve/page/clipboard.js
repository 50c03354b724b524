// Copying, also on plain HTTP, where browsers have no `navigator.clipboard`.

import { announce, warn } from "./notices.js";

const CONFIRMATION_MS = 1500;

/** @param {string} text */
function copyByCommand(text) {
  const fill = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  // Safari copies only if something is selected.
  const selection = getSelection();
  const wasEmpty = selection?.isCollapsed;
  if (wasEmpty) selection.selectAllChildren(document.body);
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (wasEmpty) selection.removeAllRanges();
  return isCopied;
}

/**
 * @param {string} text
 * @param {HTMLElement} button Shows a tick for a moment.
 */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    if (!copyByCommand(text)) return warn("The browser does not let this page copy. Select the text and copy it.");
  }
  announce("Copied");
  // An animation changes no attribute, so a code block that is growing keeps its button.
  button.querySelector(".tick")?.animate({ opacity: [1, 1] }, CONFIRMATION_MS);
  button.querySelector("svg")?.animate({ opacity: [0, 0] }, CONFIRMATION_MS);
}
