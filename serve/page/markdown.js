// Shows a text, which may be growing, as the server renders it. What the server cannot render is shown plain.

import { renderMarkdown } from "./api.js";
import { copy } from "./clipboard.js";
import { element, fromTemplate } from "./dom.js";
import * as models from "./models.js";
import { morph } from "./morph.js";

const GROWTH_PAUSE_MS = 50;
/** How long new text waits for the server before it is shown plain. */
const PATIENCE_MS = 1000;
const MAX_HIGHLIGHT_ROUNDS = 10;

/** @type {MarkdownView[]} One request at a time, and the latest first, since the reader is at the end. */
const waiting = [];
/** @type {Set<MarkdownView>} */
const failed = new Set();
let isWorking = false;

/** @param {MarkdownView} view */
function enqueue(view) {
  if (!waiting.includes(view)) waiting.push(view);
  if (isWorking) return;
  isWorking = true;
  queueMicrotask(work);
}

async function work() {
  for (let view = waiting.pop(); view; view = waiting.pop()) {
    if (!view.root.isConnected) continue;
    const began = performance.now();
    await view.render();
    // The server's cores are for the reply, so it rests at least as long as it has worked.
    const pause = Math.min(PATIENCE_MS, Math.max(GROWTH_PAUSE_MS, performance.now() - began));
    if (view.isGrowing) await new Promise((resolve) => setTimeout(resolve, pause));
  }
  isWorking = false;
}

/** @param {string} html From the server's sanitizer. */
function blocksOf(html) {
  const parsed = new DOMParser().parseFromString(html, "text/html").body;
  for (const code of parsed.querySelectorAll("pre")) {
    const frame = fromTemplate("code-template");
    frame.dataset.language = code.dataset.language;
    code.tabIndex = 0;
    code.replaceWith(frame);
    frame.append(code);
  }
  for (const table of parsed.querySelectorAll("table")) {
    const frame = element("div", { className: "table", tabIndex: 0 });
    table.replaceWith(frame);
    frame.append(table);
  }
  return [...parsed.children];
}

export class MarkdownView {
  isGrowing = false;
  #text = "";
  /** The start of the text that is shown rendered, and its blocks. */
  #shown = { length: 0, blocks: 0 };
  /** The start of that which need not be sent again. */
  #settled = { length: 0, blocks: 0 };
  /** Counts the times that the text has changed in another way than by growing. */
  #version = 0;
  #rounds = 0;
  #impatience = 0;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.root = root;
    root.onclick = ({ target }) => {
      const button = target instanceof Element && target.closest("button");
      if (button) void copy(button.parentElement?.querySelector("code")?.textContent?.replace(/\n$/, "") ?? "", button);
    };
  }

  /**
   * @param {string} text
   * @param {boolean} isGrowing
   */
  show(text, isGrowing) {
    if (text === this.#text && isGrowing === this.isGrowing) return;
    const isFirst = !this.#text;
    const isOther = !text.startsWith(this.#text);
    if (isOther) {
      this.#version++;
      this.#shown = this.#settled = { length: 0, blocks: 0 };
    }
    this.#text = text;
    this.isGrowing = isGrowing;
    this.#rounds = 0;
    if (isOther || failed.has(this) || (isFirst && !isGrowing)) this.#showRestPlain();
    if (!text) return;
    this.#impatience ||= setTimeout(() => this.#showRestPlain(), PATIENCE_MS);
    // After a failure, a request for each few tokens would only fail too.
    if (!failed.has(this) || !isGrowing) enqueue(this);
  }

  async render() {
    const [text, version] = [this.#text, this.#version];
    // The finished text goes whole, since a link can be defined far from its use.
    const from = this.isGrowing ? this.#settled : { length: 0, blocks: 0 };
    const rendered = await renderMarkdown(text.slice(from.length)).catch(() => null);
    if (version !== this.#version) return;
    if (!rendered) {
      failed.add(this);
      this.#showRestPlain();
      return;
    }
    failed.delete(this);
    clearTimeout(this.#impatience);
    this.#impatience = 0;
    const [settled, rest] = [blocksOf(rendered.settled), blocksOf(rendered.rest)];
    morph(this.root, [...settled, ...rest], from.blocks);
    this.#shown = { length: text.length, blocks: from.blocks + settled.length + rest.length };
    if (rendered.highlighted) {
      this.#settled = { length: from.length + rendered.settled_length, blocks: from.blocks + settled.length };
    } else if (++this.#rounds < MAX_HIGHLIGHT_ROUNDS && !waiting.includes(this)) {
      waiting.unshift(this);
    }
  }

  #showRestPlain() {
    clearTimeout(this.#impatience);
    this.#impatience = 0;
    const rest = this.#text.slice(this.#shown.length);
    morph(this.root, rest ? [element("p", { className: "plain unrendered" }, rest)] : [], this.#shown.blocks);
  }
}

// The server is back, or has its key.
models.changes.addEventListener("change", () => {
  for (const view of failed) {
    if (!view.root.isConnected) failed.delete(view);
    else if (!models.failure) enqueue(view);
  }
});
