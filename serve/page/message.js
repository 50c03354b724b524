// One message on the page, with its buttons and its editor.

import { copy } from "./clipboard.js";
import * as conversations from "./conversations.js";
import { asksToSend, element, find, fitHeight, fromTemplate, onPress, setText, textButton } from "./dom.js";
import { follow, stayHere } from "./follow.js";
import * as history from "./history.js";
import { MarkdownView } from "./markdown.js";
import * as models from "./models.js";
import { explain } from "./problems.js";

/** @typedef {conversations.Message} Message */

/** @param {Message} message */
function statistics({ model, tokens, timings }) {
  const rate = timings?.predicted_per_second;
  const drafts = timings?.draft_n;
  const parts = [
    model,
    tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    rate && `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`,
    drafts && `${Math.round((100 * timings.draft_n_accepted) / drafts)}% of drafts accepted`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** @param {Message} message That has no text yet. */
function progress({ model: name }) {
  const model = models.available.find(({ id }) => id === name);
  return model && !model.loaded ? `Loading ${model.id}…` : "Reading the conversation…";
}

export class MessageView {
  root = fromTemplate("message-template");
  #part = (/** @type {string} */ selector) => find(selector, HTMLElement, this.root);
  #reasoning = find(".reasoning", HTMLDetailsElement, this.root);
  #editor = find("textarea", HTMLTextAreaElement, this.root);
  #answer = new MarkdownView(this.#part(".text"));
  #thoughts = new MarkdownView(this.#part(".thoughts"));
  #isRunning = false;
  /** @type {string[] | undefined} */
  #images;
  #problem = "";
  #isNew = true;

  /**
   * @param {string} conversation
   * @param {Message} message
   */
  constructor(conversation, message) {
    this.conversation = conversation;
    this.message = message;
    const isQuestion = message.role === "user";
    this.root.classList.add(message.role);
    this.#part("h2").textContent = isQuestion ? "You" : "Model";
    this.#part(".text").classList.add(isQuestion ? "plain" : "markdown");
    this.#part(isQuestion ? ".retry" : ".resend").hidden = true;
    this.#part(isQuestion ? ".resend" : ".save").classList.add("primary");

    const press = (/** @type {string} */ name, /** @type {() => unknown} */ run) => onPress(this.#part(name), run);
    press(".copy", () => copy(this.message.content, this.#part(".copy")));
    press(".edit", () => this.#setEdit(this.message.content));
    press(".retry", () => this.#ask(() => history.retry(conversation, this.message)));
    press(".remove", () => history.remove(conversation, this.message));
    press(".cancel", () => this.#setEdit(undefined));
    press(".save", () => this.#save(false));
    press(".resend", () => this.#save(true));
    press("summary", () => this.#isRunning || stayHere());
    this.#reasoning.ontoggle = () => this.#drawReasoning();
    this.#editor.oninput = () => this.#setEdit(this.#editor.value);
    this.#editor.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#setEdit(undefined);
      else if (asksToSend(event)) this.#save(isQuestion);
      else return;
      event.preventDefault();
    };
  }

  /** @param {() => void} start Starts a reply. */
  #ask(start) {
    start();
    follow();
  }

  /** @param {string | undefined} text */
  #setEdit(text) {
    conversations.setEdit(this.conversation, this.message.id, text);
  }

  /** @param {boolean} sends */
  #save(sends) {
    const content = this.#editor.value;
    if (!content.trim() && !this.message.images) return;
    this.#setEdit(undefined);
    if (sends) this.#ask(() => history.resend(this.conversation, { ...this.message, content }));
    else if (content !== this.message.content) history.rewrite(this.conversation, this.message, content);
  }

  /**
   * @param {Message} message
   * @param {{ isRunning: boolean, isLeftOut: boolean, hasQuestion: boolean }} state
   */
  draw(message, { isRunning, isLeftOut, hasQuestion }) {
    this.message = message;
    this.#isRunning = isRunning;
    this.root.ariaBusy = String(isRunning);
    this.root.classList.toggle("left-out", isLeftOut);
    this.#part(".buttons").hidden = isRunning;
    this.#part(".copy").hidden = !message.content;
    this.#part(".retry").hidden = message.role === "user" || !hasQuestion;
    if (message.role === "user") setText(this.#part(".text"), message.content);
    else this.#answer.show(message.content, isRunning);
    const isWaiting = isRunning && !message.content && !message.reasoning;
    setText(this.#part(".progress"), isWaiting ? progress(message) : "");
    setText(this.#part(".statistics"), isWaiting ? "" : statistics(message));
    this.#drawImages();
    this.#drawReasoning();
    this.#drawProblem();
    this.#drawEditor();
    this.#isNew = false;
  }

  #drawImages() {
    if (this.#images === this.message.images) return;
    this.#images = this.message.images;
    const images = (this.#images ?? []).map((src) => element("img", { src, alt: "Attached image" }));
    this.#part(".images").replaceChildren(...images);
  }

  #drawReasoning() {
    const { content, reasoning = "" } = this.message;
    const isThinking = this.#isRunning && !content;
    this.#reasoning.hidden = !reasoning.trim();
    this.#reasoning.classList.toggle("active", isThinking);
    setText(this.#part("summary"), isThinking ? "Thinking…" : "Reasoning");
    if (this.#reasoning.open) this.#thoughts.show(reasoning, isThinking);
  }

  #drawProblem() {
    const box = this.#part(".problem");
    // A reply that is marked as being written, and is not, has lost its tab.
    const problem = this.message.problem ?? (this.message.writing ? { code: "interrupted" } : undefined);
    const explained = problem && !this.#isRunning ? explain(this.conversation, this.message, problem) : null;
    box.hidden = !explained;
    const shown = JSON.stringify(explained);
    if (shown === this.#problem) return;
    this.#problem = shown;
    if (!explained || !problem) return box.replaceChildren();
    const { text, detail, isCalm, moves } = explained;
    // The conversation may change between making a button and pressing it.
    const current = () => explain(this.conversation, this.message, problem).moves;
    const buttons = moves.map(({ label }, index) => textButton(label, () => current()[index]?.run()));
    box.classList.toggle("calm", isCalm);
    box.replaceChildren(element("p", {}, text, ...(detail ? [element("small", {}, detail)] : [])), ...buttons);
  }

  #drawEditor() {
    const text = conversations.edit(this.conversation, this.message.id);
    const [wasOpen, isOpen] = [this.root.classList.contains("editing"), text !== undefined && !this.#isRunning];
    const hadFocus = this.root.contains(document.activeElement);
    this.root.classList.toggle("editing", isOpen);
    if (wasOpen && !isOpen && hadFocus) this.#part(".edit").focus({ preventScroll: true });
    if (text === undefined || !isOpen) return;
    if (this.#editor.value !== text) this.#editor.value = text;
    fitHeight(this.#editor);
    if (wasOpen || this.#isNew) return;
    stayHere();
    this.#editor.focus();
  }
}
