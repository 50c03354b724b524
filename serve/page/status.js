// Tells the user how the server and the browser's storage are doing, and asks for the API key.

import { find, setText } from "./dom.js";
import { exportAll } from "./export.js";
import { hasKey, setKey } from "./key.js";
import * as models from "./models.js";
import { setNotice } from "./notices.js";
import * as store from "./store.js";

const STORAGE_TROUBLES = {
  full: "The browser's storage is full, so changes are not being saved. Delete some conversations to make room.",
  absent: "The browser does not let this page save, so conversations will be gone when you close the tab.",
};

const login = find("#login", HTMLFormElement);
const key = find("#key", HTMLInputElement);

function serverTrouble() {
  const { failure } = models;
  if (!failure) return models.hasAnswered && !models.available.length ? "This server has no model that can chat." : "";
  if (failure.code === "invalid_api_key") return "";
  if (failure.code === "unreachable") return "The server cannot be reached. This page reconnects when it is back.";
  return `The server refuses this page: ${failure.message}`;
}

export function drawStatus() {
  const text = serverTrouble();
  setNotice("server", text ? { text } : null);
  setNotice("storage", store.trouble && { text: STORAGE_TROUBLES[store.trouble], moves: { "Export all": exportAll } });

  const needsKey = models.failure?.code === "invalid_api_key";
  const request = hasKey() ? "That key is wrong. Enter the server's API key." : "This server needs its API key.";
  setText(find("p", HTMLElement, login), needsKey ? request : "");
  if (needsKey !== login.hidden) return;
  const hadFocus = login.contains(document.activeElement);
  login.hidden = !needsKey;
  key.value = "";
  if (needsKey) key.focus();
  else if (hadFocus) find("#message", HTMLElement).focus();
}

login.onsubmit = (event) => {
  event.preventDefault();
  setKey(key.value, find("#remember", HTMLInputElement).checked);
  key.select();
  void models.refresh();
};
