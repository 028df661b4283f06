// Reports on enrollments, in a card or in the toast.

/** @import { Child, Severity } from "./dom.js" */
/** @import { Edit, Report } from "./types.js" */
import { createMergeButton } from "./class_edits.js";
import { capitalizeText, createCloseButton, createElement, getElement, pluralize, setText } from "./dom.js";
import { addEditListener, createUndoButton, showToast } from "./undo.js";

/** Returns the advice of `report` in the console's terms, or "" if there is none. @param {Report} report */
export function formatAdvice({ name, verdict, advice, looks_like: otherName, doubts }) {
  const isDetecting = document.body.classList.contains("detect");
  /** @type {Record<string, string>} */
  const adviceByVerdict = {
    "looks-like": name === null ? "" : `It looks like “${otherName}”. If it is the same object, merge them; if not, add shots that show how they differ.`,
    "looks-like-background": "It looks like the background. Bring it closer, or add a zone around it.",
    "few-views": "Add more views of it, from other angles.",
    "similar-scene": `It differs from “${otherName}”, but the whole frames look alike. Add a zone around it.`,
  };
  const isGood = verdict === "good" || (isDetecting && verdict === "similar-scene");
  const text = isGood ? "" : adviceByVerdict[verdict] || capitalizeText(advice);
  return doubts.length ? `${text} ${pluralize(doubts.length, "shot")} may be wrong: see Classes.`.trim() : text;
}

/** @param {Report} report */
export const createMergeOffer = ({ name, verdict, looks_like: otherName }) =>
  verdict === "looks-like" && name !== null && otherName !== null && createMergeButton(name, otherName);

/** @type {(report: Report, edit: Edit | null) => [text: string, severity: Severity, ...buttons: Child[]]} */
function formatReport(report, edit) {
  const advice = formatAdvice(report);
  return [`${edit?.summary}. ${advice}`.trim(), advice ? "warning" : "success", edit && createUndoButton(edit), createMergeOffer(report)];
}

/** @type {(report: Report, edit: Edit | null) => void} */
export const showReportToast = (report, edit) => showToast(...formatReport(report, edit));

/** Adds a card above the earlier ones. It stays until it is dismissed. */
export function addReportCard() {
  const [text, details, buttons] = [createElement("p"), createElement("ul", "files"), createElement("div", "actions")];
  const closeButton = createCloseButton("Dismiss this report", () => element.remove());
  const element = createElement("li", "message report", text, closeButton, details, buttons);
  getElement("reports").prepend(element);

  /** @type {(message: string, severity?: Severity, ...children: Child[]) => void} */
  function setMessage(message, severity = "", ...children) {
    setText(text, message);
    element.dataset.severity = severity;
    closeButton.hidden = !severity; // while it shows progress
    buttons.replaceChildren(...children.flatMap((child) => child || []));
  }

  /** @param {Edit | null} edit */
  function followEdit(edit) {
    if (edit) addEditListener(edit, (end) => end === "undone" && element.remove());
  }

  /** @type {(report: Report, edit: Edit | null) => void} */
  function setReport(report, edit) {
    setMessage(...formatReport(report, edit));
    followEdit(edit);
  }
  return { element, details, setMessage, setReport, followEdit };
}
