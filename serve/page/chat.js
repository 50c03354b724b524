// Where the page starts. It opens the conversation that the address names, and draws whenever something changes.

import { drawComposer, focusComposer } from "./composer.js";
import * as conversations from "./conversations.js";
import { find } from "./dom.js";
import * as changes from "./history.js";
import * as models from "./models.js";
import { announce, clearWarning, setNotice } from "./notices.js";
import { explain } from "./problems.js";
import * as replies from "./replies.js";
import { drawSettings } from "./settings.js";
import { drawSidebar, setDrawer } from "./sidebar.js";
import { drawStatus } from "./status.js";
import * as store from "./store.js";
import { drawTranscript } from "./transcript.js";

/** Of the conversation that is open. */
let id = "";
let isDrawDue = false;
let hasListChanged = true;
let silence = 0;

function draw() {
  isDrawDue = false;
  if (!id) return;
  if (hasListChanged) drawSidebar(id);
  hasListChanged = false;
  drawSettings(id);
  drawTranscript(id);
  drawComposer(id);
  drawStatus();
  const undo = changes.undo?.conversation === id ? changes.undo : null;
  const moves = { Undo: () => changes.undo?.run(), Dismiss: dismissUndo };
  setNotice("undo", undo && { text: undo.label, isCalm: true, moves });
  const title = conversations.get(id)?.title;
  document.title = title ? `${title} · qconv` : "qconv";
  // A tab that has died in the middle of a reply sends no word of it.
  clearTimeout(silence);
  if (replies.current(id)) silence = setTimeout(drawSoon, replies.SILENCE_MS);
}

function drawSoon() {
  if (!isDrawDue) queueMicrotask(draw);
  isDrawDue = true;
}

function dismissUndo() {
  changes.forgetUndo();
  drawSoon();
}

/** @param {string} conversation */
function show(conversation) {
  id = conversation;
  hasListChanged = true;
  clearWarning();
  draw();
  focusComposer();
}

async function openFromAddress() {
  // Even a new conversation has an address, so that each tab finds its own draft after a reload.
  if (!/^#[0-9a-f]{12}$/.test(location.hash)) history.replaceState(null, "", `#${conversations.newId()}`);
  const wanted = location.hash.slice(1);
  await conversations.load(wanted);
  if (location.hash === `#${wanted}`) show(wanted);
}

function newChat() {
  setDrawer(false);
  if (!conversations.get(id) && !conversations.draft(id)) return focusComposer();
  const fresh = conversations.newId();
  history.pushState(null, "", `#${fresh}`);
  show(fresh);
}

store.subscribe((keys) => {
  hasListChanged ||= keys.some(conversations.isListed);
  drawSoon();
});
models.changes.addEventListener("change", drawSoon);
replies.onEnd((conversation, message) => {
  if (conversation === id) announce(message.problem ? explain(id, message, message.problem).text : message.content);
});
for (const button of ["#new-chat", "#new-chat-small"]) find(button, HTMLElement).onclick = newChat;
find("#skip", HTMLElement).onclick = () => find("#message", HTMLElement).focus();
document.addEventListener("keydown", (event) => {
  const isTaken = event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]");
  if (event.key === "Escape" && !isTaken) replies.stop(id);
});
addEventListener("hashchange", openFromAddress);
addEventListener("pagehide", () => {
  replies.interruptAll();
  store.leave();
});
// A page that the browser brings back from its cache has missed what other tabs did.
addEventListener("pageshow", (event) => event.persisted && location.reload());

await conversations.loadList();
await openFromAddress();
await models.refresh();
