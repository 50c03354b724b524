// The list of conversations: beside the page on a wide screen, and a drawer over it on a narrow one.

import * as conversations from "./conversations.js";
import { showDetails } from "./details.js";
import { element, find, fromTemplate, setChildren, setText } from "./dom.js";
import { exportAll } from "./export.js";

const DAY_MS = 86_400_000;
const MONTH = new Intl.DateTimeFormat("en", { month: "long", year: "numeric" });

const sidebar = find("#sidebar", HTMLElement);
const opener = find("#open-sidebar", HTMLButtonElement);
const search = find("#search", HTMLInputElement);
const list = find("#conversations", HTMLElement);
/** @type {Map<string, HTMLElement>} By conversation or by heading. */
let nodes = new Map();
let shown = "";

/** @param {number} time */
function period(time) {
  const today = new Date().setHours(0, 0, 0, 0);
  if (time >= today) return "Today";
  if (time >= today - DAY_MS) return "Yesterday";
  if (time >= today - 7 * DAY_MS) return "Past week";
  return MONTH.format(time);
}

/** @param {conversations.Listed} listed */
function drawEntry(listed) {
  const entry = nodes.get(listed.id) ?? fromTemplate("entry-template");
  const [link, more] = [find("a", HTMLAnchorElement, entry), find("button", HTMLButtonElement, entry)];
  const label = listed.isDraft ? `Draft: ${listed.title}` : listed.title;
  link.ariaCurrent = listed.id === shown ? "page" : null;
  more.onclick = () => showDetails(listed);
  if (link.textContent === label) return entry;
  link.href = `#${listed.id}`;
  link.title = listed.title;
  link.onclick = () => setDrawer(false);
  link.textContent = label;
  more.ariaLabel = `Rename, export or delete: ${listed.title}`;
  return entry;
}

/** @param {string} id Of the conversation that is open. */
export function drawSidebar(id) {
  shown = id;
  const all = conversations.list();
  const wanted = search.value.trim().toLowerCase();
  /** @type {typeof nodes} */
  const drawn = new Map();
  for (const listed of all.filter(({ title }) => title.toLowerCase().includes(wanted))) {
    const heading = period(listed.updated);
    drawn.set(heading, drawn.get(heading) ?? nodes.get(heading) ?? element("h2", {}, heading));
    drawn.set(listed.id, drawEntry(listed));
  }
  nodes = drawn;
  setChildren(list, [...nodes.values()]);
  const emptiness = all.length ? "No title has these words." : "Your conversations will be listed here.";
  setText(find("#no-conversations", HTMLElement), nodes.size ? "" : emptiness);
  find("#export-all", HTMLElement).hidden = !all.length;
}

/** @param {boolean} isOpen */
export function setDrawer(isOpen) {
  if (isOpen === document.body.classList.contains("drawer")) return;
  document.body.classList.toggle("drawer", isOpen);
  find("main", HTMLElement).inert = isOpen;
  opener.ariaExpanded = String(isOpen);
  (isOpen ? find("#close-sidebar", HTMLElement) : opener).focus();
}

opener.onclick = () => setDrawer(true);
for (const closer of ["#close-sidebar", "#shade"]) find(closer, HTMLElement).onclick = () => setDrawer(false);
sidebar.onkeydown = (event) => {
  if (event.key !== "Escape" || !document.body.classList.contains("drawer")) return;
  event.preventDefault();
  setDrawer(false);
};
// The width at which style.css makes the list a drawer.
matchMedia("(width < 52rem)").onchange = () => setDrawer(false);
search.oninput = () => drawSidebar(shown);
find("#export-all", HTMLElement).onclick = exportAll;
