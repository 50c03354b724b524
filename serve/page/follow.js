// Keeps the end of the conversation in view, but only while the reader is there.

import { find } from "./dom.js";

const SLACK_PX = 4;

const reader = find("#reader", HTMLElement);
const jump = find("#to-end", HTMLButtonElement);
let isFollowing = true;
let lastTop = 0;
let isSelecting = false;

const distanceToEnd = () => reader.scrollHeight - reader.scrollTop - reader.clientHeight;

/** Only the reader scrolls up, so growing text never looks like their leaving. */
function notePosition() {
  if (distanceToEnd() <= SLACK_PX) isFollowing = true;
  else if (reader.scrollTop < lastTop) isFollowing = false;
  lastTop = reader.scrollTop;
  jump.hidden = isFollowing;
}

function keepUp() {
  // A scroll event comes a frame late.
  notePosition();
  if (isFollowing && !isSelecting) reader.scrollTop = reader.scrollHeight;
  lastTop = reader.scrollTop;
}

export function follow() {
  isFollowing = true;
  lastTop = 0;
  keepUp();
}

/** For when the reader opens something that they want to see. */
export function stayHere() {
  isFollowing = false;
}

const sizes = new ResizeObserver(keepUp);
sizes.observe(reader);
sizes.observe(find("#messages", HTMLElement));
reader.addEventListener("scroll", notePosition, { passive: true });
// Text must not move under a pointer that is selecting it.
reader.addEventListener("pointerdown", (event) => (isSelecting = event.pointerType === "mouse" && event.button === 0));
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, () => {
    if (isSelecting && distanceToEnd() > SLACK_PX && !getSelection()?.isCollapsed) stayHere();
    isSelecting = false;
  });
}
jump.onclick = () => {
  reader.focus();
  follow();
};
