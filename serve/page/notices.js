// What the page has to say that belongs to no message. It is shown above the message box.

import { element, find, setChildren, textButton } from "./dom.js";

/** @typedef {{ text: string, isCalm?: boolean, moves?: Record<string, () => unknown> }} Notice */

const list = find("#notices", HTMLElement);
const spoken = find("#spoken", HTMLElement);
/** @type {Map<string, { notice: Notice, node: HTMLElement }>} By topic. */
const shown = new Map();

/**
 * @param {string} topic
 * @param {Notice | null} notice
 */
export function setNotice(topic, notice) {
  const present = shown.get(topic);
  if (notice && present?.notice.text === notice.text) return;
  if (present?.node.contains(document.activeElement)) find("#reader", HTMLElement).focus();
  shown.delete(topic);
  if (notice) {
    const text = element("p", { role: notice.isCalm ? "status" : "alert" }, notice.text);
    const moves = Object.entries(notice.moves ?? {}).map(([label, run]) => textButton(label, run));
    const node = element("div", { className: notice.isCalm ? "notice calm" : "notice" }, text, ...moves);
    shown.set(topic, { notice, node });
  }
  setChildren(list, [...shown.values()].map(({ node }) => node));
}

/** @param {string} text About something that the user has just tried. */
export function warn(text) {
  setNotice("warning", { text, moves: { Dismiss: clearWarning } });
}

export const clearWarning = () => setNotice("warning", null);

/** @param {string} text For screen readers only. */
export function announce(text) {
  spoken.replaceChildren(element("p", {}, text));
}
