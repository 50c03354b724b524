// Asks for replies and writes them to the store as they come. They go on while another conversation is shown.

import { ApiError, startReply } from "./api.js";
import * as conversations from "./conversations.js";
import * as models from "./models.js";
import * as store from "./store.js";

/** @typedef {conversations.Message} Message */

const SAVE_PAUSE_MS = 40;
const HEARTBEAT_MS = 1000;
/** A reply that has no heartbeat for this long has lost its tab. */
export const SILENCE_MS = 5000;
/** A reply can end a few tokens before the context does, where drafts need the room. */
const CONTEXT_SLACK = 16;

/** @type {Map<string, Reply>} By conversation. */
const running = new Map();
/** @type {(conversation: string, message: Message) => void} */
let endListener = () => {};

/** @param {typeof endListener} listener Is told of each reply that this tab has finished. */
export function onEnd(listener) {
  endListener = listener;
}

/**
 * For a model without vision, so that a conversation can go on with it.
 * @param {Message} message
 */
function withoutImages(message) {
  if (!message.images) return message;
  return { ...message, images: undefined, content: `[An image is left out here.]\n${message.content}` };
}

/**
 * @param {Message[]} history
 * @param {conversations.Settings} settings
 * @param {import("./api.js").Model | undefined} model
 */
function toRequest(history, { system, think, sampling }, model) {
  // If no model is known, the server decides about the images.
  const hasVision = !model || models.can(model, "vision");
  if (!hasVision && history.at(-1)?.images?.length) throw new ApiError({ code: "no_vision" });
  const setsThinking = think !== undefined && models.can(model, "reasoning");
  return {
    model: model?.id,
    messages: conversations.forApi(system, hasVision ? history : history.map(withoutImages)),
    ...sampling,
    ...(setsThinking && { chat_template_kwargs: { enable_thinking: think } }),
    ...(history.at(-1)?.role === "assistant" && { continue_final_message: true }),
  };
}

/**
 * @param {unknown} error
 * @returns {conversations.Problem}
 */
function problemOf(error) {
  if (!(error instanceof ApiError)) return { code: "unknown", detail: String(error) };
  // The parts of a message that the server can refuse are its images.
  const isAboutImage = /\.content\[\d+\]/.test(error.field);
  return { code: isAboutImage ? "unreadable_image" : error.code, detail: error.message };
}

class Reply {
  #abort = new AbortController();
  #heartbeat = setInterval(() => this.#save(), HEARTBEAT_MS);
  #saving = 0;

  /**
   * @param {string} conversation
   * @param {Message} message Empty, or the text to go on from.
   */
  constructor(conversation, message) {
    this.conversation = conversation;
    /** @type {Message} */
    this.message = { ...message, problem: undefined, timings: undefined };
    this.key = conversations.keys.message(conversation, message.id);
  }

  async run() {
    this.#save();
    try {
      this.end(await this.#receive());
    } catch (error) {
      if (!this.#abort.signal.aborted) void models.refresh();
      this.end(problemOf(error));
    }
  }

  /** @returns {Promise<conversations.Problem | undefined>} */
  async #receive() {
    await models.refresh();
    this.#abort.signal.throwIfAborted();
    const settings = conversations.settings(this.conversation);
    const model = models.chosen(settings);
    // The conversation keeps its model, whichever is loaded later.
    if (!settings.model) conversations.change(this.conversation, { settings: { ...settings, model: model?.id } });
    this.message.model = model?.id;
    this.#save();

    const first = conversations.get(this.conversation)?.start ?? "";
    const history = conversations.messages(this.conversation).filter(({ id, content, images }) => {
      return id >= first && id <= this.message.id && (content || images?.length);
    });
    const chunks = await startReply(toRequest(history, settings, model), this.#abort.signal);
    const refreshed = model?.loaded ? null : models.refresh();

    const earlierTokens = this.message.content ? (this.message.tokens ?? 0) : 0;
    let [finish, total] = ["", 0];
    for await (const { choices, usage, timings } of chunks) {
      const [choice] = choices;
      this.message.content += choice?.delta.content ?? "";
      this.message.reasoning = (this.message.reasoning ?? "") + (choice?.delta.reasoning_content ?? "");
      this.message.timings = timings ?? this.message.timings;
      finish = choice?.finish_reason ?? finish;
      if (usage) [this.message.tokens, total] = [earlierTokens + usage.completion_tokens, usage.total_tokens];
      this.#saving ||= setTimeout(() => this.#save(), SAVE_PAUSE_MS);
    }
    if (finish !== "length") return undefined;
    await refreshed;
    const context = models.available.find(({ id }) => id === model?.id)?.max_model_len ?? Infinity;
    return { code: total + CONTEXT_SLACK >= context ? "context_filled" : "length" };
  }

  #save() {
    clearTimeout(this.#saving);
    this.#saving = 0;
    if (!this.#abort.signal.aborted) conversations.put(this.conversation, { ...this.message, writing: Date.now() });
  }

  /** @param {conversations.Problem} [problem] */
  end(problem) {
    if (this.#abort.signal.aborted) return;
    this.abandon();
    const message = { ...this.message, writing: undefined, problem };
    conversations.put(this.conversation, message);
    endListener(this.conversation, message);
  }

  abandon() {
    this.#abort.abort();
    clearInterval(this.#heartbeat);
    running.delete(this.conversation);
  }
}

/**
 * @param {string} conversation
 * @param {Message} [begun] A reply to go on with, in place of a new one.
 */
export function start(conversation, begun) {
  stop(conversation);
  const message = begun ?? conversations.append(conversation, { role: "assistant", content: "", writing: Date.now() });
  const reply = new Reply(conversation, message);
  running.set(conversation, reply);
  void reply.run();
  return message;
}

/** @param {Message} message */
const isBeingWritten = (message) => Math.abs(Date.now() - (message.writing ?? 0)) < SILENCE_MS;

/**
 * The reply that this tab or another is receiving.
 * @param {string} conversation
 */
export function current(conversation) {
  const own = running.get(conversation)?.message.id;
  return conversations.messages(conversation).findLast((message) => message.id === own || isBeingWritten(message));
}

/** @param {string} conversation */
export function stop(conversation) {
  const problem = { code: "stopped" };
  running.get(conversation)?.end(problem);
  const elsewhere = current(conversation);
  if (elsewhere) conversations.put(conversation, { ...elsewhere, writing: undefined, problem });
}

export function interruptAll() {
  for (const reply of running.values()) reply.end({ code: "interrupted" });
}

// A reply ends when its message is removed or stopped, by whichever tab. This tab may have saved it again meanwhile, so
// it has the last word.
store.subscribe((keys) => {
  for (const reply of [...running.values()].filter(({ key }) => keys.includes(key))) {
    const stored = /** @type {Message | undefined} */ (store.get(reply.key));
    if (stored?.writing) continue;
    reply.abandon();
    store.write([reply.key, stored]);
  }
});
