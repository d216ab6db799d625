// Makes elements. A child that is a string becomes a text node, so data is never read as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// An unchanged text is left alone, so that a selection lasts and a screen reader does not repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// A bar of parts, each a class name and a share of the whole.
export function meter(...parts) {
  const fills = parts.map(([className, share]) => {
    const fill = element("span", className);
    fill.style.width = `${100 * Math.min(share, 1)}%`;
    return fill;
  });
  return element("span", "meter", ...fills);
}
