// The message box, with its images and buttons. Its draft is in the store from the first key on.

import * as conversations from "./conversations.js";
import { asksToSend, find, fitHeight, fromTemplate, isTouchScreen, onPress } from "./dom.js";
import { follow } from "./follow.js";
import * as history from "./history.js";
import { prepareImage } from "./images.js";
import * as models from "./models.js";
import { clearWarning, warn } from "./notices.js";
import * as replies from "./replies.js";

const MAX_IMAGES = 8;
/** Send and Stop are one button, and a double tap is not always reported as one. */
const DOUBLE_PRESS_MS = 500;

const box = find("#message", HTMLTextAreaElement);
const action = find("#send", HTMLButtonElement);
const attach = find("#attach", HTMLButtonElement);
const picker = find("#picker", HTMLInputElement);
const thumbnails = find("#attached", HTMLElement);
const think = find("#think", HTMLButtonElement);
let id = "";
/** @type {string[]} */
let shownImages = [];
let lastPress = -Infinity;
/** Ends when every image that was chosen is attached. */
let attaching = Promise.resolve();

const currentModel = () => models.chosen(conversations.settings(id));
const draftText = (/** @type {string} */ conversation) => conversations.draft(conversation)?.text ?? "";

/** Not on a phone, where the keyboard would cover the conversation. */
export function focusComposer() {
  if (!isTouchScreen()) box.focus();
}

/** @param {string} conversation */
export function drawComposer(conversation) {
  id = conversation;
  const [text, images, model] = [draftText(id), conversations.attached(id), currentModel()];
  box.disabled = false;
  if (box.value !== text) box.value = text;
  fitHeight(box);
  if (images.length !== shownImages.length || images.some((image, index) => image !== shownImages[index])) {
    shownImages = images;
    thumbnails.replaceChildren(...images.map(thumbnail));
  }
  const isRunning = Boolean(replies.current(id));
  action.ariaLabel = action.title = isRunning ? "Stop" : "Send";
  action.classList.toggle("running", isRunning);
  action.ariaDisabled = String(!isRunning && !text.trim() && !images.length);
  attach.hidden = !models.can(model, "vision");
  think.hidden = !models.can(model, "reasoning");
  think.ariaPressed = String(conversations.settings(id).think ?? model?.thinks_by_default ?? false);
}

/**
 * @param {string} url
 * @param {number} index
 */
function thumbnail(url, index) {
  const node = fromTemplate("thumbnail-template");
  find("img", HTMLImageElement, node).src = url;
  onPress(find("button", HTMLButtonElement, node), () => {
    conversations.setDraft(id, draftText(id), conversations.attached(id).toSpliced(index, 1));
    focusComposer();
  });
  return node;
}

/**
 * @param {string} conversation
 * @param {File} file
 */
async function attachFile(conversation, file) {
  const url = await prepareImage(file).catch(() => null);
  const images = conversations.attached(conversation);
  if (!url) warn(`“${file.name}” is damaged, or is not an image that this browser reads. Try a PNG or JPEG file.`);
  else if (images.length >= MAX_IMAGES) warn(`A message takes ${MAX_IMAGES} images. Send the others with the next.`);
  else conversations.setDraft(conversation, draftText(conversation), [...images, url]);
}

/** @param {File[]} files */
function attachFiles(files) {
  if (!files.length) return;
  if (!models.can(currentModel(), "vision")) return warn("This model cannot see images, so nothing was attached.");
  const conversation = id;
  clearWarning();
  for (const file of files) attaching = attaching.then(() => attachFile(conversation, file));
}

async function send() {
  const conversation = id;
  await attaching;
  const [text, images] = [draftText(conversation), conversations.attached(conversation)];
  if (replies.current(conversation) || (!text.trim() && !images.length)) return;
  clearWarning();
  history.send(conversation, text, images);
  conversations.setDraft(conversation, "", []);
  follow();
}

box.oninput = () => conversations.setDraft(id, box.value);
box.onkeydown = (event) => {
  if (!asksToSend(event)) return;
  event.preventDefault();
  void send();
};
action.onclick = (event) => {
  const isRunning = Boolean(replies.current(id));
  const isRepeat = event.detail > 1 || (isRunning && event.timeStamp - lastPress < DOUBLE_PRESS_MS);
  if (isRepeat) return;
  lastPress = event.timeStamp;
  if (isRunning) replies.stop(id);
  else void send();
  focusComposer();
};
think.onclick = () => conversations.changeSettings(id, { think: think.ariaPressed !== "true" });
attach.onclick = () => picker.click();
picker.onchange = () => {
  attachFiles([...(picker.files ?? [])]);
  picker.value = "";
};
box.onpaste = (event) => {
  const files = [...(event.clipboardData?.files ?? [])];
  const hasText = Boolean(event.clipboardData?.getData("text/plain"));
  // The browser inserts the text. Office programs add an image of it, which is no loss to a model without vision.
  if (!hasText || models.can(currentModel(), "vision")) attachFiles(files);
};
document.ondragover = (event) => {
  if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attachFiles([...event.dataTransfer.files]);
};
