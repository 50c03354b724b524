// Conversations as files to download.

import * as conversations from "./conversations.js";
import { element } from "./dom.js";

/** Some browsers start the download only after the user has confirmed it. */
const URL_LIFE_MS = 60_000;

/**
 * @param {string} title
 * @param {"md" | "json"} extension
 * @param {string} text
 */
function download(title, extension, text) {
  const stem = title.match(/[\p{L}\p{M}\p{N}]{1,16}/gu)?.slice(0, 6).join("-") ?? "conversation";
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  element("a", { href, download: `${stem}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), URL_LIFE_MS);
}

/**
 * Its `messages` are as chat completions take them.
 * @param {conversations.Listed} listed
 */
async function asData({ id, title, updated }) {
  await conversations.load(id);
  const { model, system, think, sampling } = conversations.settings(id);
  return {
    title,
    updated: new Date(updated).toISOString(),
    model,
    ...sampling,
    ...(think !== undefined && { chat_template_kwargs: { enable_thinking: think } }),
    messages: conversations.forApi(system, conversations.messages(id)),
    draft: conversations.draft(id)?.text,
  };
}

/** @param {conversations.Listed} listed */
export async function exportJson(listed) {
  download(listed.title, "json", JSON.stringify(await asData(listed), null, 2));
}

export async function exportAll() {
  download("qconv-conversations", "json", JSON.stringify(await Promise.all(conversations.list().map(asData)), null, 2));
}

/**
 * A code block that nothing in the text can end, for text that is not Markdown.
 * @param {string} text
 */
function fenced(text) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}text\n${text.trimEnd()}\n${fence}`;
}

/**
 * A reply that was cut off inside a code block would take the rest of the file with it.
 * @param {string} markdown
 */
function closed(markdown) {
  let open = "";
  for (const [, fence = "", info = ""] of markdown.matchAll(/^ {0,3}(`{3,}|~{3,})([^`\n]*)$/gm)) {
    if (!open) open = fence;
    else if (fence.startsWith(open) && !info.trim()) open = "";
  }
  return open ? `${markdown}\n${open}` : markdown;
}

/** @param {string} text */
const escaped = (text) => text.replace(/[\\`*_[\]<>&~#!]/g, "\\$&");

/** @param {conversations.Listed} listed */
export async function exportMarkdown({ id, title }) {
  await conversations.load(id);
  const { system } = conversations.settings(id);
  const blocks = [`# ${escaped(title)}`, ...(system?.trim() ? ["## System prompt", fenced(system)] : [])];
  for (const { role, content, reasoning, images = [], model } of conversations.messages(id)) {
    if (role === "user") {
      blocks.push("## You", ...images.map((url) => `![Attached image](${url})`), content && fenced(content));
    } else if (content || reasoning) {
      const quoted = reasoning ? reasoning.trim().replace(/^/gm, "> ") : "";
      blocks.push(`## ${escaped(model ?? "Model")}`, quoted, closed(content));
    }
  }
  download(title, "md", `${blocks.filter(Boolean).join("\n\n")}\n`);
}
