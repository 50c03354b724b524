// The changes that a user makes to a conversation. Each that takes messages away can be undone.

import * as conversations from "./conversations.js";
import * as replies from "./replies.js";

/** @typedef {conversations.Message} Message */

/** @type {{ conversation: string, label: string, run: () => void } | null} */
export let undo = null;

export function forgetUndo() {
  undo = null;
}

/**
 * @param {string} id
 * @param {string} label
 * @param {Message[]} before The messages that the change removes or alters.
 * @param {() => Message | void} change Gives the message that it adds, if any.
 */
function undoably(id, label, before, change) {
  const added = change();
  const run = () => {
    undo = null;
    if (!conversations.get(id)) return;
    if (added) conversations.removeMessages(id, [added]);
    for (const message of before) conversations.put(id, message);
  };
  undo = before.some((message) => message.content || message.images) ? { conversation: id, label, run } : null;
}

/**
 * Stops any reply first, so that what is kept for undoing is final.
 * @param {string} id
 * @param {Message} first
 */
function messagesFrom(id, first) {
  replies.stop(id);
  return conversations.messages(id).filter((message) => message.id >= first.id);
}

/**
 * A question that is asked again must be sent, even if it was among those left out.
 * @param {string} id
 */
function reply(id) {
  const question = conversations.messages(id).findLast((message) => message.role === "user");
  if (question && question.id < (conversations.get(id)?.start ?? "")) conversations.change(id, { start: undefined });
  return replies.start(id);
}

/**
 * @param {string} id
 * @param {string} content
 * @param {string[]} images
 */
export function send(id, content, images) {
  undo = null;
  conversations.append(id, { role: "user", content, ...(images.length > 0 && { images }) });
  replies.start(id);
}

/**
 * Asks for another reply in place of this one and all that follows it.
 * @param {string} id
 * @param {Message} message
 */
export function retry(id, message) {
  const removed = messagesFrom(id, message);
  const label = removed.length > 1 ? "The reply and all after it were replaced." : "The reply was replaced.";
  undoably(id, label, removed, () => {
    conversations.removeMessages(id, removed);
    return reply(id);
  });
}

/**
 * @param {string} id
 * @param {Message} message
 */
export function goOn(id, message) {
  if (!message.content) return retry(id, message);
  undo = null;
  replies.start(id, message);
}

/**
 * Sends a changed question in place of all that followed it.
 * @param {string} id
 * @param {Message} question
 */
export function resend(id, question) {
  const before = messagesFrom(id, question);
  undoably(id, "The question was sent again, in place of what followed it.", before, () => {
    conversations.removeMessages(id, before.slice(1));
    conversations.put(id, question);
    return reply(id);
  });
}

/**
 * @param {string} id
 * @param {Message} message
 * @param {string} content
 */
export function rewrite(id, message, content) {
  undoably(id, "The message was changed.", [message], () => {
    conversations.put(id, { ...message, content, problem: undefined, writing: undefined });
  });
}

/**
 * @param {string} id
 * @param {Message} message
 */
export function remove(id, message) {
  undoably(id, "The message was removed.", [message], () => conversations.removeMessages(id, [message]));
}

/**
 * The question from which on about half of the messages that the model is sent would remain, if there is one.
 * @param {string} id
 */
export function laterStart(id) {
  const start = conversations.get(id)?.start ?? "";
  const questions = conversations.messages(id).filter((message) => message.role === "user" && message.id >= start);
  return questions.length > 1 ? questions[Math.floor(questions.length / 2)]?.id : undefined;
}
