// The dialog in which a conversation is renamed, exported or deleted.

import * as conversations from "./conversations.js";
import { find, onPress } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import { announce } from "./notices.js";

const dialog = find("#details", HTMLDialogElement);
const title = find("#title", HTMLInputElement);
const confirmation = find("#confirm-deletion", HTMLDialogElement);

/** @param {conversations.Listed} listed */
export function showDetails(listed) {
  const { id } = listed;
  const named = () => ({ ...listed, title: title.value.trim() || listed.title });
  title.value = listed.title;
  title.oninput = () => conversations.change(id, { title: named().title });
  find("fieldset", HTMLFieldSetElement, dialog).hidden = listed.isDraft;
  onPress(find("#export-markdown", HTMLElement), () => exportMarkdown(named()));
  onPress(find("#export-json", HTMLElement), () => exportJson(named()));
  onPress(find("#delete", HTMLElement), () => {
    find("q", HTMLElement, confirmation).textContent = named().title;
    confirmation.showModal();
  });
  onPress(find("#delete-for-good", HTMLElement), async () => {
    confirmation.close();
    dialog.close();
    await conversations.remove(id);
    find("#new-chat", HTMLElement).focus();
    announce("Deleted");
  });
  dialog.showModal();
  title.select();
}
