// Builds and updates elements. A string only ever becomes a text node, never HTML.

/** A checkbox shows these properties, and ignores its attributes once it has been clicked. */
const PROPERTIES = ["checked", "indeterminate"];
/** The handlers and other properties that each element was given. */
const handlers = new WeakMap();

const flat = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/**
 * Builds an element, as in `h("a.quiet", {href}, "text")`. `vars` sets custom CSS properties, and `key`
 * identifies the element across updates.
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const own = {};
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (PROPERTIES.includes(name)) {
      element[name] = own[name] = Boolean(value);
      continue;
    }
    if (value === null || value === undefined || value === false) continue;
    if (name === "vars") {
      for (const [key, one] of Object.entries(value)) element.style.setProperty(`--${key}`, one);
    } else if (name.startsWith("on")) {
      element[name] = own[name] = value;
    } else {
      element.setAttribute(name === "key" ? "data-key" : name, value === true ? "" : value);
    }
  }
  handlers.set(element, own);
  element.append(...flat(children));
  return element;
}

const matchKey = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

/** Makes a parent's children look like these, reusing the old nodes so that focus and selection survive. */
export function update(parent, ...children) {
  const wanted = flat(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = Map.groupBy([...parent.childNodes], matchKey);
  const nodes = wanted.map((node) => reuse(old.get(matchKey(node))?.shift(), node));
  for (const left of [...old.values()].flat()) left.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function reuse(old, node) {
  if (!old) return node;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // The content security policy forbids setting the style attribute.
    else old.setAttribute(name, value);
  }
  for (const name of Object.keys(handlers.get(old))) old[name] = null;
  handlers.set(old, handlers.get(node));
  Object.assign(old, handlers.get(node));
  update(old, ...node.childNodes);
  return old;
}
