// Modal dialogs, one at a time.

/** @import { Child } from "./dom.js" */
/** @import { ClassName } from "./types.js" */
import { createButton, createElement, getElement } from "./dom.js";
import { bindNameField } from "./names.js";

const MAX_SUGGESTION_COUNT = 100;

/** @typedef {{ title: string, detail?: string, content?: Child[], confirmText?: string, isDestructive?: boolean }} DialogOptions */

const dialog = getElement("dialog", HTMLDialogElement);
let lastDialog = Promise.resolve(false);

export const closeDialog = () => dialog.close();

/**
 * Resolves to whether the user confirms. Without `confirmText`, the dialog can only be closed.
 * @param {DialogOptions} options
 */
export function showDialog({ title, detail, content = [], confirmText, isDestructive }) {
  const openDialog = () => {
    const heading = Object.assign(createElement("h2", "", title), { id: "dialog-title" });
    const cancel = createButton(confirmText ? "Cancel" : "Close", closeDialog);
    const confirm = createElement("button", isDestructive ? "danger" : "primary", confirmText);
    Object.assign(confirm, { id: "dialog-confirm", value: "confirm" });
    const buttons = createElement("div", "button-row", cancel, confirmText && confirm);
    const form = createElement("form", "", heading, detail && createElement("p", "muted", detail), ...content, buttons);
    form.method = "dialog";
    dialog.replaceChildren(form);
    dialog.returnValue = "";
    dialog.showModal();
    const input = form.querySelector("input");
    (input ?? cancel).focus();
    input?.select();
    return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "confirm")));
  };
  return (lastDialog = lastDialog.then(openDialog));
}

/** Returns a required field for a name. @param {string} value */
export function createNameInput(value) {
  const attributes = { value, required: true, maxLength: 200, pattern: ".*\\S.*", placeholder: "Name", ariaLabel: "Name" };
  return Object.assign(createElement("input"), attributes, { autocomplete: "off", autocapitalize: "none", spellcheck: false });
}

/**
 * Resolves to a class name, which may be new, or to undefined if the dialog is canceled.
 * @param {DialogOptions & { value?: string, excludedName?: ClassName, preferredNames?: string[] }} options
 */
export async function askClassName({ value = "", content = [], excludedName, preferredNames, ...options }) {
  const [input, hints] = [createNameInput(value), createElement("div", "hints")];
  const field = bindNameField(input, hints, { maxCount: MAX_SUGGESTION_COUNT, isListAlwaysShown: true, excludedName, preferredNames });
  return (await showDialog({ ...options, content: [...content, input, hints] })) ? field.getName() : undefined;
}
