// What went wrong with a reply, in a person's words, and what the page lets them do about it.

import * as conversations from "./conversations.js";
import { find } from "./dom.js";
import * as history from "./history.js";
import * as models from "./models.js";

/** @typedef {keyof ReturnType<typeof possibleMoves>} MoveName */
/** @typedef {{ text: string, moves: MoveName[], isCalm?: boolean, showsDetail?: boolean }} Explanation */

/** @type {Explanation} */
const UNKNOWN = { text: "The server could not answer.", moves: ["retry"], showsDetail: true };
/** @type {Record<string, Explanation>} */
const EXPLANATIONS = {
  stopped: { text: "Stopped.", moves: ["goOn"], isCalm: true },
  length: { text: "The reply reached its limit of tokens.", moves: ["goOn", "settings"], isCalm: true },
  interrupted: { text: "The page was closed or reloaded before the reply ended.", moves: ["goOn"], isCalm: true },
  connection_lost: { text: "The connection was lost before the reply ended.", moves: ["goOn"] },
  unreachable: { text: "The server could not be reached. Check that qconv is running.", moves: ["goOn"] },
  shutting_down: { text: "The server was stopped. Start it again first.", moves: ["goOn"] },
  queue_full: { text: "The server is busy with other requests. Give it a moment.", moves: ["goOn"] },
  invalid_api_key: { text: "The server needs its API key. Enter it below first.", moves: ["goOn"] },
  context_length_exceeded: {
    text: "This conversation is longer than the model can read at once.",
    moves: ["shorten", "edit", "newChat"],
  },
  context_filled: {
    text: "The reply was cut off, because the conversation is now as long as the model can read at once.",
    moves: ["shorten", "edit", "newChat"],
  },
  request_too_large: {
    text: "This conversation is too large to send.",
    moves: ["shorten", "dropImages", "edit", "newChat"],
  },
  unreadable_image: { text: "The server could not use an image.", moves: ["dropImages"], showsDetail: true },
  no_vision: { text: "This model cannot see images.", moves: ["dropImages", "chooseModel", "retry"] },
  model_not_found: { text: "The server no longer has this model.", moves: ["chooseModel", "retry"] },
  model_load_failed: { text: "The model could not be loaded.", moves: ["chooseModel", "retry"], showsDetail: true },
};

/**
 * The moves that are possible for the last reply of a conversation.
 * @param {string} id
 * @param {conversations.Message} reply
 */
function possibleMoves(id, reply) {
  const question = conversations.messages(id).findLast((message) => message.role === "user");
  const start = history.laterStart(id);
  const move = (/** @type {string} */ label, /** @type {() => void} */ run) => ({ label, run });
  const shorten = () => {
    conversations.change(id, { start });
    history.goOn(id, reply);
  };
  return {
    retry: move("Try again", () => history.retry(id, reply)),
    goOn: move(reply.content ? "Continue" : "Try again", () => history.goOn(id, reply)),
    shorten: start ? move("Leave out older messages", shorten) : undefined,
    edit: question && move("Edit the question", () => conversations.setEdit(id, question.id, question.content)),
    dropImages:
      question?.images && move("Send without images", () => history.resend(id, { ...question, images: undefined })),
    chooseModel: models.available.length > 1 ? move("Choose another model", chooseModel) : undefined,
    settings: move("Change the limit", () => find("#open-settings", HTMLButtonElement).click()),
    newChat: move("New chat", () => find("#new-chat", HTMLButtonElement).click()),
  };
}

function chooseModel() {
  const choice = find("#model-choice", HTMLSelectElement);
  choice.focus();
  if ("showPicker" in choice) choice.showPicker();
}

/**
 * @param {string} id
 * @param {conversations.Message} reply
 * @param {conversations.Problem} problem
 */
export function explain(id, reply, problem) {
  const { text, moves, isCalm, showsDetail } = EXPLANATIONS[problem.code] ?? UNKNOWN;
  const possible = conversations.messages(id).at(-1)?.id === reply.id ? possibleMoves(id, reply) : undefined;
  return {
    text,
    isCalm: Boolean(isCalm),
    // The server's hint and the name of the field are for programs.
    detail: (showsDetail && problem.detail?.split("\nhint: ")[0]?.replace(/^`messages\S*` /, "It ")) || "",
    moves: moves.flatMap((name) => possible?.[name] ?? []),
  };
}
