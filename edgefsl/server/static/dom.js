// DOM helpers. Strings are inserted only as text nodes, so a user's text is never parsed as HTML.

/** @typedef {Node | string | false | null | undefined} Child Falsy children are omitted. */
/** @typedef {"success" | "warning" | "error" | ""} Severity */
/**
 * @template Item
 * @typedef {{ element: HTMLElement, update?: (item: Item) => void }} View
 */

/**
 * @template {HTMLElement} [Type=HTMLElement]
 * @param {string} id
 * @param {new () => Type} [type]
 * @returns {Type}
 */
export function getElement(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof (type ?? HTMLElement))) throw new TypeError(`expected an element with the id ${id}.`);
  return /** @type {Type} */ (element);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} [className]
 * @param {Child[]} children
 */
export function createElement(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/** @type {(content: Child, onclick: () => unknown, className?: string) => HTMLButtonElement} */
export const createButton = (content, onclick, className) =>
  Object.assign(createElement("button", className, content), { type: "button", onclick });

/** @type {(label: string, onclick: () => unknown) => HTMLButtonElement} */
export const createCloseButton = (label, onclick) =>
  Object.assign(createButton("×", onclick, "close plain"), { ariaLabel: label, title: label });

/**
 * Skips an unchanged `text`, because writing it clears the selection and makes screen readers repeat it.
 * @type {(element: HTMLElement, text: string, severity?: Severity) => void}
 */
export function setText(element, text, severity) {
  if (element.textContent !== text) element.textContent = text;
  if (severity !== undefined) element.dataset.severity = severity;
}

/** @type {WeakMap<HTMLElement, Map<unknown, View<any>>>} */
const viewsByParent = new WeakMap();

/**
 * Makes the children of `parent` show `items`. The element of a key is created once, and is moved only if the order
 * changes, so a redraw keeps the focus, the scroll positions and the loaded images.
 * @template Item
 * @param {HTMLElement} parent
 * @param {Item[]} items
 * @param {(item: Item) => unknown} getKey
 * @param {(item: Item) => View<Item>} createView
 */
export function renderList(parent, items, getKey, createView) {
  const oldViews = viewsByParent.get(parent) ?? new Map();
  const views = new Map(items.map((item) => [getKey(item), oldViews.get(getKey(item)) ?? createView(item)]));
  viewsByParent.set(parent, views);
  for (const [key, { element }] of oldViews) {
    if (views.has(key)) continue;
    if (element.contains(document.activeElement)) focusElement(parent);
    element.remove();
  }
  let next = parent.firstChild;
  for (const { element } of views.values()) {
    if (element === next) next = element.nextSibling;
    else parent.insertBefore(element, next);
  }
  for (const item of items) views.get(getKey(item))?.update?.(item);
}

/** Gives `element` the focus, without scrolling and without making it a tab stop. @param {HTMLElement} element */
export function focusElement(element) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** @type {(count: number, noun: string) => string} */
export const pluralize = (count, noun) => `${count} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
/** @param {string} text */
export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** @param {string} timestamp */
export const formatTime = (timestamp) => new Date(timestamp).toLocaleTimeString([], { hourCycle: "h23" });
/** @type {(durationMs: number) => Promise<void>} */
export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));
