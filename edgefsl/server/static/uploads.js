// Enrollment from image files and dropped directories. A batch is one change, and has one report.

/** @import { Severity } from "./dom.js" */
/** @import { BatchReport } from "./types.js" */
import { ApiError, requireApiError, sendReliably } from "./api.js";
import { askClassName, showDialog } from "./dialogs.js";
import { createElement, getElement, pluralize } from "./dom.js";
import { nameField } from "./hold.js";
import { classesByName, foldCase, listClassNames, quoteClass } from "./names.js";
import { addReportCard, createMergeOffer, formatAdvice } from "./reports.js";
import { createUndoButton, showToast } from "./undo.js";

const MAX_BATCH_SIZE = 1000; // as in edgefsl/server/batch_routes.py
const MAX_FILE_BYTES = 100e6; // as in edgefsl/server/security.py
const MAX_LISTED_NAME_COUNT = 12;
const FILE_ERROR_STATUSES = [413, 422];

/** @typedef {{ fileName: string, directoryName: string, read: () => Promise<File> }} SourceFile */
/** @typedef {SourceFile & { className: string }} LabeledFile */

const fileInput = getElement("file-input", HTMLInputElement);
let lastBatch = Promise.resolve();

/** @type {(file: File) => SourceFile} */
const wrapFile = (file) => ({ fileName: file.name, directoryName: "", read: async () => file });

/** Lists the files in `entry`, except hidden ones. @type {(entry: FileSystemEntry, directoryName: string) => Promise<SourceFile[]>} */
async function listFiles(entry, directoryName) {
  if (directoryName && entry.name.startsWith(".")) return [];
  if (entry.isFile) {
    /** @type {() => Promise<File>} */
    const read = () => new Promise((resolve, reject) => /** @type {FileSystemFileEntry} */ (entry).file(resolve, reject));
    return [{ fileName: entry.name, directoryName, read }];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  /** @type {FileSystemEntry[]} */
  const children = [];
  for (let count = -1; count < children.length; ) { // each call returns only the next few entries
    count = children.length;
    children.push(...(await new Promise((resolve) => reader.readEntries(resolve, () => resolve([])))));
  }
  children.sort((left, right) => left.name.localeCompare(right.name));
  return (await Promise.all(children.map((child) => listFiles(child, entry.name)))).flat();
}

/** Asks for the class of `files`, unless one is typed. Files from several directories get those directories' names. @param {SourceFile[]} files */
async function labelFiles(files) {
  const directoryNames = [...new Set(files.map(({ directoryName }) => directoryName))];
  const photoCount = pluralize(files.length, "photo");
  if (directoryNames.length > 1 && !directoryNames.includes("")) {
    const names = directoryNames.slice(0, MAX_LISTED_NAME_COUNT).join(", ") + (directoryNames.length > MAX_LISTED_NAME_COUNT ? ", …" : "");
    const title = `Teach ${directoryNames.length} classes from ${photoCount}?`;
    if (!(await showDialog({ title, detail: `Each folder is a class: ${names}`, confirmText: "Teach" }))) return [];
    const spellings = new Map(listClassNames().map((name) => [foldCase(name), name]));
    const findName = (/** @type {string} */ name) => (classesByName.has(name) ? name : (spellings.get(foldCase(name)) ?? name));
    return files.map((file) => ({ ...file, className: findName(file.directoryName.normalize()) }));
  }
  const [typedName, value] = [nameField.getName(), directoryNames.length === 1 ? directoryNames[0] : ""];
  const title = `What ${files.length > 1 ? `are these ${photoCount}` : "is this photo"} of?`;
  const className = (!value && typedName) || (await askClassName({ title, value, confirmText: "Teach" }));
  return className ? files.map((file) => ({ ...file, className })) : [];
}

/** @param {SourceFile[]} sourceFiles */
async function enrollFiles(sourceFiles) {
  if (!sourceFiles.length) return showToast("No files were found in what was dropped.", "warning");
  const files = await labelFiles(sourceFiles);
  for (let start = 0; start < files.length; start += MAX_BATCH_SIZE) {
    const [batch, card] = [files.slice(start, start + MAX_BATCH_SIZE), addReportCard()];
    card.setMessage(`Waiting to send ${pluralize(batch.length, "photo")}…`);
    card.element.scrollIntoView({ block: "nearest" });
    lastBatch = lastBatch.then(() => enrollBatch(batch, card)).catch((error) => card.setMessage(requireApiError(error).message, "error"));
  }
}

/** Resolves to why the file was refused, or to null. @type {(batchId: number, index: number, file: LabeledFile) => Promise<string | null>} */
async function uploadFile(batchId, index, { fileName, className, read }) {
  // Read first: a browser reports an unreadable file as a network error.
  const body = await read().then(async (file) => (file.size > MAX_FILE_BYTES ? file : new Blob([await file.arrayBuffer()]))).catch(() => null);
  if (!body) return "cannot be read";
  if (body.size > MAX_FILE_BYTES) return `is over the limit of ${MAX_FILE_BYTES / 1e6} MB`;
  try {
    await sendReliably("PUT", `batches/${batchId}/photos`, { query: { index, name: className, filename: fileName }, body });
    return null;
  } catch (error) {
    const { status, message } = requireApiError(error);
    if (!FILE_ERROR_STATUSES.includes(status)) throw error;
    return message.replace(/^The upload /, "");
  }
}

/** @type {(files: LabeledFile[], card: ReturnType<typeof addReportCard>) => Promise<void>} */
async function enrollBatch(files, card) {
  /** @type {(string | null)[]} */
  const refusals = [];
  let batchId = 0;
  try {
    batchId = /** @type {{ result: { id: number } }} */ (await sendReliably("POST", "batches")).result.id;
    for (const [index, file] of files.entries()) {
      card.setMessage(`Sending photo ${index + 1} of ${files.length}…`);
      refusals.push(await uploadFile(batchId, index, file));
    }
  } catch (error) {
    const { status, message } = requireApiError(error);
    throw new ApiError(`Nothing was added. ${status ? message : "The connection to the device was lost."}`, status);
  }
  card.setMessage("Learning…");
  /** @type {Awaited<ReturnType<typeof sendReliably<BatchReport>>>} */
  const { result, edit } = await sendReliably("POST", `batches/${batchId}/finish`);

  const resultsByIndex = new Map(result.files.map((file) => [file.index, file]));
  const classNames = new Set(files.map(({ className }) => className));
  const rows = files.map(({ fileName, className }, index) => {
    const [{ added, warning } = {}, refusal] = [resultsByIndex.get(index), refusals[index]];
    const label = classNames.size > 1 ? `${className}/${fileName}` : fileName;
    if (refusal) return createResultRow(label, refusal, "error");
    if (!added) return createResultRow(label, "is in the class already", "");
    return createResultRow(label, warning ? `was added, but ${warning}` : "was added", warning ? "warning" : "success");
  });
  const [onlyReport] = result.reports.length === 1 ? result.reports : [];
  const advisedReports = result.reports.filter((report) => formatAdvice(report));
  const classRows = onlyReport ? [] : advisedReports.map((report) => createResultRow(`${report.name}:`, formatAdvice(report), "warning"));
  const { error: failedRows = [], ...otherRows } = Object.groupBy(rows, (row) => row.dataset.severity || "none");
  card.details.replaceChildren(...failedRows, ...classRows, ...["warning", "none", "success"].flatMap((key) => otherRows[key] ?? []));

  const addedCount = result.files.filter(({ added }) => added).length;
  const countText = `${addedCount < files.length ? `${addedCount} of ` : ""}${pluralize(files.length, "photo")}`;
  const target = onlyReport ? quoteClass(onlyReport.name) : pluralize(result.reports.length, "class");
  const text = addedCount ? `Added ${countText} to ${target}. ${onlyReport ? formatAdvice(onlyReport) : ""}`.trim() : "Nothing was added.";
  const isClean = addedCount === files.length && !advisedReports.length;
  const severity = isClean ? "success" : failedRows.length === files.length ? "error" : "warning";
  card.setMessage(text, severity, edit && createUndoButton(edit), onlyReport && createMergeOffer(onlyReport));
  card.followEdit(edit);
}

/** @type {(label: string, text: string, severity: Severity) => HTMLElement} */
function createResultRow(label, text, severity) {
  const row = createElement("li", "", createElement("strong", "", label), ` ${text}`);
  row.dataset.severity = severity;
  return row;
}

getElement("select-files").onclick = () => fileInput.click();
fileInput.onchange = () => {
  const files = [...(fileInput.files ?? [])];
  fileInput.value = "";
  if (files.length) enrollFiles(files.map(wrapFile));
};
const isTeachable = (/** @type {DragEvent} */ event) => event.dataTransfer?.types.includes("Files") && !document.body.classList.contains("read-only");
addEventListener("dragover", (event) => {
  event.preventDefault();
  getElement("drop-overlay").hidden = !isTeachable(event);
});
addEventListener("dragleave", ({ relatedTarget }) => (getElement("drop-overlay").hidden ||= !relatedTarget));
addEventListener("drop", async (event) => {
  event.preventDefault();
  getElement("drop-overlay").hidden = true;
  if (!isTeachable(event)) return;
  const lists = [...(event.dataTransfer?.items ?? [])].map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? listFiles(entry, "") : file ? [wrapFile(file)] : [];
  });
  enrollFiles((await Promise.all(lists)).flat());
});
