// The toast, the list of recent changes, and their Undo buttons.

/** @import { Child, Severity } from "./dom.js" */
/** @import { Content } from "./api.js" */
/** @import { Edit } from "./types.js" */
import { sendReliably, watchList } from "./api.js";
import { createButton, createCloseButton, createElement, formatTime, getElement, renderList } from "./dom.js";

const TOAST_MS = 12_000;

/** @typedef {"undone" | "expired"} EditEnd */
/** The listeners of each edit that can still be undone. @type {Map<string, ((end: EditEnd) => void)[]>} */
const listenersByKey = new Map();
/** @type {Set<string>} */
let listedKeys = new Set();
let toastTimer = 0;

/** @type {(text: string, severity: Severity, ...buttons: Child[]) => void} */
export function showToast(text, severity, ...buttons) {
  const toast = getElement("toast");
  const hideToast = () => (toast.hidden = true);
  toast.replaceChildren(createElement("p", "", text), createElement("div", "", ...buttons, createCloseButton("Close", hideToast)));
  toast.dataset.severity = severity;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hideToast, TOAST_MS);
}

/** Calls `listener` once, when `edit` is undone from any window or can no longer be. @type {(edit: Edit, listener: (end: EditEnd) => void) => void} */
export const addEditListener = ({ key }, listener) => void listenersByKey.set(key, [...(listenersByKey.get(key) ?? []), listener]);

/** @type {(key: string, end: EditEnd) => void} */
function endEdit(key, end) {
  for (const listener of listenersByKey.get(key) ?? []) listener(end);
  listenersByKey.delete(key);
}

/** @param {Edit} edit */
export function createUndoButton(edit) {
  const button = createButton("Undo", async () => {
    await sendReliably("POST", "undo", { json: { key: edit.key } });
    endEdit(edit.key, "undone");
    showToast(`Undone: ${edit.summary}.`, "");
  });
  addEditListener(edit, () => (button.hidden = true));
  return button;
}

/** Requests a change, and reports it in a toast with Undo. @type {(method: string, path: string, content?: Content) => Promise<void>} */
export async function applyEdit(method, path, content) {
  const { edit } = await sendReliably(method, path, content);
  if (edit) showToast(`${edit.summary}.`, "", createUndoButton(edit));
}

/** @param {(Edit & { time: string, undone: boolean })[]} edits */
function renderEdits(edits) {
  const keys = new Set(edits.map(({ key }) => key));
  for (const key of listedKeys) if (!keys.has(key)) endEdit(key, "expired");
  listedKeys = keys;
  getElement("changes-empty").hidden = edits.length > 0;
  renderList(getElement("changes"), edits, ({ key }) => key, (edit) => {
    const time = createElement("time", "muted numeric", formatTime(edit.time));
    const element = createElement("li", "", time, createElement("span", "", edit.summary), createUndoButton(edit));
    return { element, update: ({ undone }) => element.classList.toggle("undone", undone) };
  });
  for (const { key, undone } of edits) if (undone) endEdit(key, "undone");
}

export const syncEdits = watchList("edits", renderEdits);

export function clearEdits() {
  for (const key of listenersByKey.keys()) endEdit(key, "expired");
  renderEdits([]);
}
