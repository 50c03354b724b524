// The little Markdown that makes a reply readable. Text only ever becomes text nodes: no HTML, links or images.

export function element(tag, text) {
  const node = document.createElement(tag);
  node.textContent = text;
  return node;
}

function inline(line) {
  const heading = /^#{1,6} (.*)/.exec(line);
  if (heading) return [element("strong", heading[1])];
  return line.split(/(`[^`]+`|\*\*[^*]+\*\*)/).map((piece, index) => {
    if (index % 2 === 0) return piece;
    return piece[0] === "`" ? element("code", piece.slice(1, -1)) : element("strong", piece.slice(2, -2));
  });
}

// A code block that is still open is shown as one too.
export function render(text) {
  const nodes = document.createDocumentFragment();
  let block = null;
  for (const line of text.split("\n")) {
    const fence = /^\s*(`{3,})([^`]*)$/.exec(line);
    if (!block && fence) {
      block = { fence: fence[1], node: nodes.appendChild(element("pre", "")) };
    } else if (!block) {
      nodes.append(...inline(line), "\n");
    } else if (fence && fence[1].startsWith(block.fence) && !fence[2].trim()) {
      block = null;
    } else {
      block.node.append(line + "\n");
    }
  }
  return nodes;
}
