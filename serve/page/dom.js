// Finding and making elements.

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @param {ParentNode} [parent]
 * @returns {T}
 */
export function find(selector, kind, parent = document) {
  const found = parent.querySelector(selector);
  if (!(found instanceof kind)) throw new Error(`${selector} is no ${kind.name}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @param {...(Node | string)} children
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {string} id Of a template in index.html. */
export function fromTemplate(id) {
  const content = document.importNode(find(`#${id}`, HTMLTemplateElement).content, true);
  return find("*", HTMLElement, content);
}

/**
 * Leaves the same text alone, so that it stays selected and is not announced again.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Like `replaceChildren`, but a child that stays in its place keeps its focus and selection.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * The second half of a double click is ignored, since the first may have put another button under the pointer.
 * @param {HTMLElement} button
 * @param {() => unknown} action
 */
export function onPress(button, action) {
  button.onclick = (event) => {
    if (event.detail < 2) action();
  };
}

/**
 * @param {string} label
 * @param {() => unknown} action
 */
export function textButton(label, action) {
  const button = element("button", { type: "button" }, label);
  onPress(button, action);
  return button;
}

/** Whether the keyboard is one on the screen, which covers half of it and has no Shift+Enter. */
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** @param {KeyboardEvent} event */
export function asksToSend(event) {
  // Safari ends a composition before it reports the Enter that confirmed it, with this code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing) return false;
  return event.ctrlKey || event.metaKey || !isTouchScreen();
}

/**
 * Makes a text box as high as its text, in browsers without `field-sizing`.
 * @param {HTMLTextAreaElement} box
 */
export function fitHeight(box) {
  if (CSS.supports("field-sizing", "content")) return;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}
