// What a conversation is, and where its parts are in the store. Each message is a record of its own, so that two tabs
// do not overwrite each other's. A record is never changed in place: views compare them by identity.

import * as store from "./store.js";

/** @typedef {"temperature" | "top_k" | "top_p" | "min_p" | "presence_penalty" | "max_tokens"} SamplingName */
/** @typedef {Partial<Record<SamplingName, number>>} Sampling */
/**
 * Only what the user has chosen.
 * @typedef {object} Settings
 * @property {string} [model]
 * @property {string} [system]
 * @property {boolean} [think]
 * @property {Sampling} [sampling]
 */
/**
 * It exists from its first message on.
 * @typedef {object} Conversation
 * @property {string} title
 * @property {number} updated
 * @property {Settings} settings
 * @property {string} [start] The model is not sent the messages before the one with this id.
 */
/** @typedef {{ code: string, detail?: string }} Problem */
/**
 * @typedef {object} Message
 * @property {string} id Sorts in the conversation's order.
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string[]} [images] As data URLs.
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {number} [writing] When the tab that is receiving the reply last said so.
 * @property {number} [tokens]
 * @property {import("./api.js").Timings} [timings]
 * @property {Problem} [problem] Why the reply is not whole.
 */
/** @typedef {{ text: string, updated: number }} Draft */
/** @typedef {{ id: string, title: string, updated: number, isDraft: boolean }} Listed */

const TITLE_LENGTH = 60;
const LAST_SETTINGS = "list/settings";

export const keys = {
  conversation: (/** @type {string} */ id) => `list/conversation/${id}`,
  draft: (/** @type {string} */ id) => `list/draft/${id}`,
  contents: (/** @type {string} */ id) => `in/${id}/`,
  attached: (/** @type {string} */ id) => `in/${id}/attached`,
  message: (/** @type {string} */ id, /** @type {string} */ message) => `in/${id}/message/${message}`,
  edit: (/** @type {string} */ id, /** @type {string} */ message) => `in/${id}/edit/${message}`,
};

/**
 * Whether a change of this record can change the list.
 * @param {string} key
 */
export function isListed(key) {
  const draftOf = key.startsWith(keys.draft("")) && key.slice(keys.draft("").length);
  return draftOf ? !get(draftOf) : key.startsWith(keys.conversation(""));
}

export const loadList = () => store.load("list/");
/** @param {string} id */
export const load = (id) => store.load(keys.contents(id));

/** `crypto.randomUUID` is missing on plain HTTP, which is how a phone reaches the server. */
export function newId() {
  return [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** @param {string} id */
export const get = (id) => /** @type {Conversation | undefined} */ (store.get(keys.conversation(id)));
/** @param {string} id */
export const draft = (id) => /** @type {Draft | undefined} */ (store.get(keys.draft(id)));
/** @param {string} id */
export const attached = (id) => /** @type {string[]} */ (store.get(keys.attached(id)) ?? []);
/** @param {string} id */
export const messages = (id) => store.entries(keys.message(id, "")).map(([, value]) => /** @type {Message} */ (value));

/**
 * The text in a message's editor, if that is open.
 * @param {string} id
 * @param {string} message
 */
export const edit = (id, message) => /** @type {string | undefined} */ (store.get(keys.edit(id, message)));

/**
 * @param {string} id
 * @param {string} message
 * @param {string | undefined} text
 */
export const setEdit = (id, message, text) => store.write([keys.edit(id, message), text]);

/**
 * A new conversation has the settings that were chosen last.
 * @param {string} id
 */
export const settings = (id) => get(id)?.settings ?? /** @type {Settings} */ (store.get(LAST_SETTINGS) ?? {});

/**
 * @param {string} id
 * @param {Settings} changes
 */
export function changeSettings(id, changes) {
  const changed = { ...settings(id), ...changes };
  store.write([LAST_SETTINGS, changed]);
  change(id, { settings: changed });
}

/**
 * @param {string} id
 * @param {Partial<Conversation>} changes
 */
export function change(id, changes) {
  const conversation = get(id);
  if (conversation) store.write([keys.conversation(id), { ...conversation, ...changes }]);
}

/**
 * @param {string} id
 * @param {string} text
 * @param {string[]} [images] If they have changed.
 */
export function setDraft(id, text, images) {
  /** @type {store.Change[]} */
  const changes = images ? [[keys.attached(id), images.length ? images : undefined]] : [];
  const isEmpty = !text && !(images ?? attached(id)).length;
  store.write([keys.draft(id), isEmpty ? undefined : { text, updated: Date.now() }], ...changes);
}

/** @param {string} text */
function titleOf(text) {
  const characters = [...text.slice(0, 10 * TITLE_LENGTH).trim().replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_LENGTH).join("") + (characters.length > TITLE_LENGTH ? "…" : "") || "Untitled";
}

/**
 * @param {string} id
 * @param {Omit<Message, "id">} fields
 * @returns {Message}
 */
export function append(id, fields) {
  // Later than the last, even if the clock was set back.
  const time = Math.max(Date.now(), Number.parseInt(messages(id).at(-1)?.id ?? "0") + 1);
  const message = { id: `${String(time).padStart(15, "0")}-${newId()}`, ...fields };
  const conversation = { title: titleOf(fields.content), settings: settings(id), ...get(id), updated: Date.now() };
  store.write([keys.conversation(id), conversation], [keys.message(id, message.id), message]);
  return message;
}

/**
 * @param {string} id
 * @param {Message} message
 */
export const put = (id, message) => store.write([keys.message(id, message.id), message]);

/**
 * @param {string} id
 * @param {Message[]} removed
 */
export function removeMessages(id, removed) {
  removeKeys(removed.flatMap((message) => [keys.message(id, message.id), keys.edit(id, message.id)]));
}

/** @param {string} id */
export async function remove(id) {
  await load(id);
  removeKeys([keys.conversation(id), keys.draft(id), ...store.entries(keys.contents(id)).map(([key]) => key)]);
}

/** @param {string[]} removed */
function removeKeys(removed) {
  store.write(...removed.map((key) => /** @type {store.Change} */ ([key, undefined])));
}

/**
 * The latest first. A draft that was never sent is listed too, so that it can be found again.
 * @returns {Listed[]}
 */
export function list() {
  const ids = (/** @type {string} */ prefix) => store.entries(prefix).map(([key]) => key.slice(prefix.length));
  const listed = [...new Set([...ids(keys.conversation("")), ...ids(keys.draft(""))])].map((id) => {
    const [conversation, unsent] = [get(id), draft(id)];
    const title = conversation?.title ?? titleOf(unsent?.text ?? "");
    return { id, title, updated: (conversation ?? unsent)?.updated ?? 0, isDraft: !conversation };
  });
  return listed.sort((a, b) => b.updated - a.updated);
}

/**
 * The messages as chat completions take them.
 * @param {string | undefined} system
 * @param {Message[]} history
 */
export function forApi(system, history) {
  const converted = history.map(({ role, content, images, reasoning }) => {
    const parts = images?.map((url) => ({ type: "image_url", image_url: { url } }));
    return {
      role,
      content: parts ? [...parts, { type: "text", text: content }] : content,
      ...(reasoning && { reasoning_content: reasoning }),
    };
  });
  return [...(system?.trim() ? [{ role: "system", content: system }] : []), ...converted];
}
