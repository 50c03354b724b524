// Changes a part of the page as little as possible, so that a selection in it survives.

/**
 * Makes the children of `parent`, from the one at `first` on, equal to `wanted`.
 * @param {Element} parent
 * @param {Node[]} wanted
 * @param {number} [first]
 */
export function morph(parent, wanted, first = 0) {
  const restoreSelection = rememberSelection(parent);
  morphChildren(parent, wanted, first);
  restoreSelection();
}

/**
 * @param {Node} parent
 * @param {Node[]} wanted
 * @param {number} first
 */
function morphChildren(parent, wanted, first) {
  const present = [...parent.childNodes].slice(first);
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.appendChild(node);
    else if (old instanceof Text && node instanceof Text) morphText(old, node.data);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) morphChildren(old, [...node.childNodes], 0);
    else old.replaceWith(node);
  });
  for (const old of present.slice(wanted.length)) old.remove();
}

/**
 * @param {Text} node
 * @param {string} text
 */
function morphText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

/**
 * Text can move to another element, as when its closing `**` arrives. Then the selection is put back on it.
 * @param {Element} root
 * @returns {() => void}
 */
function rememberSelection(root) {
  const selection = getSelection();
  if (!selection?.rangeCount || selection.isCollapsed || !selection.getRangeAt(0).intersectsNode(root)) return () => {};
  const range = selection.getRangeAt(0);
  const isBackward = selection.focusNode === range.startContainer && selection.focusOffset === range.startOffset;
  const selected = range.toString();
  const start = offsetIn(root, range.startContainer, range.startOffset);
  const end = offsetIn(root, range.endContainer, range.endOffset);
  const inside = (root.textContent ?? "").slice(start, end);

  return () => {
    if (range.toString() === selected) return;
    const shift = nearest(root.textContent ?? "", inside, start ?? 0) - (start ?? 0);
    /** @type {[Node, number]} */
    const from = start === undefined ? [range.startContainer, range.startOffset] : pointAt(root, start + shift);
    /** @type {[Node, number]} */
    const to = end === undefined ? [range.endContainer, range.endOffset] : pointAt(root, end + shift);
    if (isBackward) selection.setBaseAndExtent(...to, ...from);
    else selection.setBaseAndExtent(...from, ...to);
  };
}

/**
 * Where `part` is in `text`, as near to `offset` as possible; `offset` if it is nowhere.
 * @param {string} text
 * @param {string} part
 * @param {number} offset
 */
function nearest(text, part, offset) {
  const found = [text.lastIndexOf(part, offset), text.indexOf(part, offset)].filter((at) => at >= 0);
  return found.sort((a, b) => Math.abs(a - offset) - Math.abs(b - offset))[0] ?? offset;
}

/**
 * How much of the text of `root` is before a point, if the point is in `root`.
 * @param {Element} root
 * @param {Node} node
 * @param {number} offset
 */
function offsetIn(root, node, offset) {
  if (!root.contains(node)) return undefined;
  const before = new Range();
  before.setStart(root, 0);
  before.setEnd(node, offset);
  return before.toString().length;
}

/**
 * @param {Element} root
 * @param {number} offset
 * @returns {[Node, number]}
 */
function pointAt(root, offset) {
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  let left = offset;
  for (let node = texts.nextNode(); node instanceof Text; node = texts.nextNode()) {
    if (left <= node.length) return [node, left];
    left -= node.length;
  }
  return [root, root.childNodes.length];
}
