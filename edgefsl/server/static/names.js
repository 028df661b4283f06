// The gallery's class names: their display, searching them, and the field that takes one.

/** @import { ClassName, GalleryClass } from "./types.js" */
import { createButton, createElement, renderList, setText } from "./dom.js";

// The names that format_label reserves in edgefsl/recognizer/labels.py, and the texts shown where a class name can be.
const RESERVED_NAME = /^"*(unknown|none|null|unavailable|–|recording|background|other…)"*$/i;

/** The classes by name, in display order. The background, if it has shots, is last. @type {Map<ClassName, GalleryClass>} */
export const classesByName = new Map();
export const listClassNames = () => [...classesByName.keys()].filter((name) => name !== null);

/** Returns `name`, in double quotes if it is reserved. Distinct names always give distinct text. @param {string} name */
export const formatClassName = (name) => (RESERVED_NAME.test(name) ? `"${name}"` : name);
/** @param {ClassName} label */
export const formatLabel = (label) => (label === null ? "unknown" : formatClassName(label));
/** Returns the phrase for a class in a sentence. @param {ClassName} name */
export const quoteClass = (name) => (name === null ? "the background" : `“${name}”`);

/** @param {string} name */
export const foldCase = (name) => name.toUpperCase().toLowerCase();
/** @param {string} text */
const splitWords = (text) => foldCase(text).normalize("NFKD").replace(/\p{M}/gu, "").match(/[\p{L}\p{N}]+/gu) ?? [];

/** Returns a test for the names that hold every word of `query`, whatever their case, accents and punctuation. @param {string} query */
export function createNameFilter(query) {
  const words = splitWords(query);
  return (/** @type {string} */ name) => {
    const letters = splitWords(name).join("");
    return words.length ? words.every((word) => letters.includes(word)) : name.includes(query.trim());
  };
}

/**
 * Makes `input` a field for a class name, with its matching classes listed in `hints`. A name that differs from a class
 * only in case stands for that class, unless the user opts out.
 * @param {HTMLInputElement} input
 * @param {HTMLElement} hints
 * @param {{ maxCount: number, isListAlwaysShown?: boolean, excludedName?: ClassName, preferredNames?: string[] }} options
 */
export function bindNameField(input, hints, { maxCount, isListAlwaysShown = false, excludedName, preferredNames = [] }) {
  const [checkbox, notice] = [Object.assign(createElement("input"), { type: "checkbox" }), createElement("span")];
  const caseHint = createElement("label", "case-hint", checkbox, notice);
  const list = createElement("div", "suggestions");
  hints.replaceChildren(caseHint, list);
  const getText = () => input.value.normalize().replace(/[\u00a0\u202f]/g, " ").trim(); // as the server stores it
  const listNames = () => [...new Set([...preferredNames, ...listClassNames()])].filter((name) => name !== excludedName);

  function findCaseVariant() {
    const text = getText();
    return classesByName.has(text) ? undefined : listNames().find((name) => foldCase(name) === foldCase(text));
  }

  function renderHints() {
    const [text, variant] = [getText(), findCaseVariant()];
    caseHint.hidden = !variant;
    setText(notice, variant ? `This will use the class “${variant}”. Check to keep “${text}” separate.` : "");
    const isShown = isListAlwaysShown || (text && !variant && !classesByName.has(text));
    const names = isShown ? listNames().filter(createNameFilter(text)).slice(0, maxCount) : [];
    renderList(list, names, String, (name) => ({ element: createButton(formatClassName(name), () => setName(name)) }));
  }

  /** @param {string} name */
  function setName(name) {
    input.value = name;
    checkbox.checked = false;
    renderHints();
  }

  input.oninput = () => {
    checkbox.checked = false;
    renderHints();
  };
  renderHints();
  return { renderHints, getName: () => (!checkbox.checked && findCaseVariant()) || getText() };
}
