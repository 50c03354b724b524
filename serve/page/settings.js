// The choice of model in the header, and the dialog with the system prompt and the sampling settings.

import * as conversations from "./conversations.js";
import { find, setText } from "./dom.js";
import { hasKey, setKey } from "./key.js";
import * as models from "./models.js";

const name = find("#model-name", HTMLElement);
const choice = find("#model-choice", HTMLSelectElement);
const opener = find("#open-settings", HTMLButtonElement);
const dialog = find("#settings", HTMLDialogElement);
const system = find("#system", HTMLTextAreaElement);
const forgetKey = find("#forget-key", HTMLButtonElement);
const numbers = [...find("#sampling", HTMLElement).querySelectorAll("input")];
let id = "";

const nameOf = (/** @type {HTMLInputElement} */ input) => /** @type {conversations.SamplingName} */ (input.name);

/** @param {string} conversation */
export function drawSettings(conversation) {
  const isOther = id !== conversation;
  id = conversation;
  const settings = conversations.settings(id);
  const model = models.chosen(settings);
  const labels = models.available.map((offered) => (offered.loaded ? offered.id : `${offered.id} (not loaded)`));
  choice.hidden = labels.length < 2;
  name.hidden = !choice.hidden;
  setText(name, model?.id ?? "");
  // New options would close the open list.
  if (labels.join("\n") !== [...choice.options].map((option) => option.textContent).join("\n")) {
    choice.replaceChildren(...models.available.map((offered, index) => new Option(labels[index], offered.id)));
  }
  if (choice.value !== model?.id) choice.value = model?.id ?? "";
  opener.classList.toggle("changed", Boolean(settings.system?.trim() || Object.keys(settings.sampling ?? {}).length));
  if (isOther) dialog.close();
}

function fill() {
  const settings = conversations.settings(id);
  const model = models.chosen(settings);
  // The listed defaults are those for the model's usual way of answering.
  const isUsual = !models.can(model, "reasoning") || settings.think !== !model?.thinks_by_default;
  system.value = settings.system ?? "";
  for (const input of numbers) {
    const usual = model?.default_settings?.[nameOf(input)];
    input.value = String(settings.sampling?.[nameOf(input)] ?? "");
    input.placeholder = isUsual && typeof usual === "number" ? String(Number(usual.toPrecision(6))) : "Default";
  }
  forgetKey.hidden = !hasKey();
}

function save() {
  const given = numbers.filter((input) => input.value !== "" && input.validity.valid);
  const sampling = Object.fromEntries(given.map((input) => [input.name, input.valueAsNumber]));
  conversations.changeSettings(id, { system: system.value, sampling });
}

choice.onchange = () => conversations.changeSettings(id, { model: choice.value });
opener.onclick = () => {
  fill();
  dialog.showModal();
};
dialog.oninput = save;
find("#reset-settings", HTMLButtonElement).onclick = () => {
  conversations.changeSettings(id, { system: undefined, sampling: undefined, think: undefined });
  fill();
};
forgetKey.onclick = () => {
  setKey("", false);
  dialog.close();
  void models.refresh();
};
