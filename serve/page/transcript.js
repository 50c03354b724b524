// The messages of the conversation that is open.

import * as conversations from "./conversations.js";
import { find, fromTemplate, onPress, setChildren } from "./dom.js";
import { follow } from "./follow.js";
import { MessageView } from "./message.js";
import * as replies from "./replies.js";

const reader = find("#reader", HTMLElement);
const list = find("#messages", HTMLElement);
const divider = fromTemplate("divider-template");
/** @type {Map<string, { view: MessageView, drawn: unknown[] }>} By message. */
let views = new Map();
let shown = "";

/** @param {string} id */
export function drawTranscript(id) {
  const isOther = id !== shown;
  const messages = conversations.messages(id);
  const start = conversations.get(id)?.start ?? "";
  const running = replies.current(id);
  const firstQuestion = messages.findIndex(({ role }) => role === "user");
  const focused = document.activeElement;
  const hadFocus = list.contains(focused);
  shown = id;

  views = new Map(
    messages.map((message) => [message.id, views.get(message.id) ?? { view: new MessageView(id, message), drawn: [] }]),
  );
  /** @type {HTMLElement[]} */
  const nodes = [...views.values()].map(({ view }) => view.root);
  const leftOut = messages.filter((message) => message.id < start).length;
  if (leftOut) nodes.splice(leftOut, 0, divider);
  setChildren(list, nodes);

  messages.forEach((message, index) => {
    const entry = views.get(message.id);
    const hasQuestion = firstQuestion >= 0 && firstQuestion < index;
    const state = { isRunning: message === running, isLeftOut: index < leftOut, hasQuestion };
    const isLast = index === messages.length - 1;
    const inputs = [message, conversations.edit(id, message.id), isLast, ...Object.values(state)];
    // The last one also shows what depends on the models.
    if (!entry || (!isLast && inputs.every((input, at) => input === entry.drawn[at]))) return;
    entry.drawn = inputs;
    entry.view.draw(message, state);
  });
  find("#welcome", HTMLElement).hidden = messages.length > 0;

  // The keyboard must not be left on a button that is gone.
  const hasLostFocus = document.activeElement === document.body || !document.activeElement?.checkVisibility();
  if (hadFocus && hasLostFocus) reader.focus({ preventScroll: true });
  if (isOther) follow();
}

onPress(find("button", HTMLButtonElement, divider), () => conversations.change(shown, { start: undefined }));
