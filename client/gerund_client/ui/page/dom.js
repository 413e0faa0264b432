// Builds and updates elements. Strings only ever become text, never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | Leaf[][]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function html(tag, attributes = {}, ...children) {
  return furnish(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {Element} element @param {Attributes} attributes @param {Child[]} children */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value || value === 0) element.setAttribute(name, String(value));
  }
  element.append(...nodesOf(children));
  return element;
}

/** @param {Child[]} children */
function nodesOf(children) {
  return children.flat(2).filter((child) => child || child === 0)
    .map((child) => child instanceof Node ? child : new Text(String(child)));
}

/**
 * Changes only what differs, so that focus, selections and clicks outlast a redraw.
 * @param {Element} parent @param {Child[]} children
 */
export function fill(parent, ...children) {
  const nodes = nodesOf(children);
  nodes.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && node instanceof Element && old.tagName === node.tagName) {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      fill(old, [...node.childNodes]);
    } else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild?.remove();
}

/** @template {Element} T @param {string} id @param {new () => T} type */
export function find(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`The page has no ${type.name} called ${id}`);
  return element;
}

/** @param {string} id */
export function place(id) {
  return find(id, HTMLElement);
}

/**
 * Headers that start with ">" are of columns that are aligned right.
 * @param {string[]} headers @param {(Leaf | Leaf[])[][]} rows
 */
export function table(headers, rows) {
  const style = (/** @type {number} */ column) => ({
    class: headers[column][0] === ">" && "right",
  });
  const heads = headers.map((header, column) => html("th", style(column), header.replace(">", "")));
  const body = rows.map((row) => html("tr", {}, row.map((cell, n) => html("td", style(n), cell))));
  return html("table", {}, html("thead", {}, html("tr", {}, heads)), html("tbody", {}, body));
}

/**
 * Calls `action` for a click on anything in `parent` that has the attribute `data-NAME`.
 * @param {Element} parent @param {string} name @param {(value: string) => void} action
 */
export function onClick(parent, name, action) {
  parent.addEventListener("click", ({ target }) => {
    const clicked = target instanceof Element && target.closest(`[data-${name}]`);
    if (clicked) action(clicked.getAttribute(`data-${name}`) ?? "");
  });
}

/**
 * Keys that work anywhere in the graph's page but in a field.
 * @param {Record<string, () => void>} actions
 */
export function onKeys(actions) {
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target instanceof Element && event.target.matches("input, select");
    const isChord = event.ctrlKey || event.metaKey || (event.altKey && event.key.length > 1);
    if (isTyping || isChord || event.defaultPrevented || place("workspace").hidden) return;
    if (Object.hasOwn(actions, event.key)) {
      event.preventDefault();
      actions[event.key]();
    }
  });
}
