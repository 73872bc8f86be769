// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

/**
 * @typedef {Node | string | false | null | undefined} Leaf
 * @typedef {Leaf | (Leaf | Leaf[])[]} Child
 * @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes
 */

const HANDLERS = ["onclick", "onchange", "onsubmit"];

/** @param {Child[]} children */
const nodes = (children) =>
  children.flat(2).flatMap((child) => (child ? [typeof child === "string" ? new Text(child) : child] : []));

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @template {keyof HTMLElementTagNameMap} T @param {T} tag @param {Attributes} attributes @param {Child[]} children */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {Node | null} node */
const identity = (node) => `${node?.nodeName} ${node instanceof Element && node.getAttribute("data-key")}`;

/**
 * Gives `parent` these children, but keeps each present node of the same tag and `data-key`, and with it the focus,
 * the selection and whatever has been typed.
 * @param {Element} parent @param {Child[]} children
 */
export function patch(parent, ...children) {
  const present = Map.groupBy(parent.childNodes, identity);
  const pairs = nodes(children).map((wanted) => ({ wanted, kept: present.get(identity(wanted))?.shift() }));
  for (const unused of [...present.values()].flat()) unused.remove();
  pairs.forEach(({ wanted, kept }, at) => {
    if (kept && kept !== wanted) update(kept, wanted);
    if (parent.childNodes[at] !== (kept ?? wanted)) parent.insertBefore(kept ?? wanted, parent.childNodes[at] ?? null);
  });
}

/** @param {Node} node @param {Node} wanted */
function update(node, wanted) {
  if (node instanceof Element && wanted instanceof Element) {
    for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of wanted.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    for (const name of HANDLERS) Reflect.set(node, name, Reflect.get(wanted, name));
    patch(node, ...wanted.childNodes);
  } else if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
}

/** @param {string} label @param {Child[]} controls */
export const field = (label, ...controls) => h("label", { class: "field" }, h("span", {}, label), ...controls);

/** @param {string} name @param {string[][]} options Value and text. @param {string} chosen @param {(value: string) => void} [choose] */
export function select(name, options, chosen, choose) {
  const onchange = (/** @type {Event} */ event) => choose?.(/** @type {HTMLSelectElement} */ (event.target).value);
  const option = (/** @type {string[]} */ [value, text = value]) =>
    h("option", { value, selected: value === chosen }, text);
  return h("select", { name, onchange }, options.map(option));
}

/** A handler for `onsubmit`. @param {(values: Record<string, string>, form: HTMLFormElement) => void} use */
export const submitted = (use) => (/** @type {Event} */ event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  use(Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)])), form);
};

/** @param {string} title @param {Child[]} text */
export const empty = (title, ...text) =>
  h("div", { class: "empty", "data-key": "empty" }, h("h2", {}, title), h("p", {}, ...text));

/** Nothing, unless there is an error. @param {unknown} error */
export const failure = (error) =>
  error instanceof Error &&
  h("p", { class: "notice bad", role: "alert", "data-key": error.message }, prose(error.message));

/** A message from Opgate, with what it quotes in backticks set as code. @param {string} message */
export const prose = (message) => message.split(/`([^`]*)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

/** @param {string} label @param {number} value @param {number} max */
export const bar = (label, value, max) => h("progress", { value, max: Math.max(max, value, 1), "aria-label": label });
