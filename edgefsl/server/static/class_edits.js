// The dialogs that rename, merge and delete. Each request carries the versions of the classes that its dialog showed,
// so the device refuses it if they have changed since.

/** @import { GalleryClass } from "./types.js" */
import { ApiError } from "./api.js";
import { askClassName, showDialog } from "./dialogs.js";
import { capitalizeText, createButton, createElement, pluralize } from "./dom.js";
import { createImage, createThumbnail } from "./images.js";
import { classesByName, quoteClass } from "./names.js";
import { applyEdit } from "./undo.js";

const PREVIEW_SHOT_COUNT = 4;

/** @param {GalleryClass} galleryClass */
function createPreview({ name, shots }) {
  const caption = createElement("p", "muted", `${capitalizeText(quoteClass(name))}, ${pluralize(shots.length, "shot")}`);
  return createElement("div", "preview", caption, createElement("div", "strip", ...shots.slice(0, PREVIEW_SHOT_COUNT).map(createThumbnail)));
}

/** @param {string} name */
function requireClass(name) {
  const galleryClass = classesByName.get(name);
  if (!galleryClass) throw new ApiError(`there is no class named “${name}”. Nothing was changed.`, 404);
  return galleryClass;
}

/** @type {(source: GalleryClass, target: GalleryClass) => Promise<void>} */
async function mergeClasses(source, target) {
  const title = `Merge ${quoteClass(source.name)} into ${quoteClass(target.name)}?`;
  const detail = `They become one class of ${pluralize(source.shots.length + target.shots.length, "shot")}.`;
  if (!(await showDialog({ title, detail, content: [source, target].map(createPreview), confirmText: "Merge" }))) return;
  const json = { name: target.name, merge: true, version: target.version };
  await applyEdit("PATCH", "classes", { query: { name: source.name, version: source.version }, json });
}

/** @type {(sourceName: string, targetName: string) => HTMLButtonElement} */
export const createMergeButton = (sourceName, targetName) =>
  createButton(`Merge into “${targetName}”`, async () => mergeClasses(requireClass(sourceName), requireClass(targetName)));

/** @param {GalleryClass} source */
export async function selectMergeTarget(source) {
  const title = `Merge ${quoteClass(source.name)} into which class?`;
  const name = await askClassName({ title, excludedName: source.name, confirmText: "Next" });
  if (name && name !== source.name) await mergeClasses(source, requireClass(name));
}

/** @param {GalleryClass} source */
export async function renameClass(source) {
  const { name: oldName, version } = source;
  const name = await askClassName({ title: `Rename ${quoteClass(oldName)}`, value: oldName ?? "", excludedName: oldName, confirmText: "Rename" });
  if (!name || name === oldName) return;
  const target = classesByName.get(name);
  await (target ? mergeClasses(source, target) : applyEdit("PATCH", "classes", { query: { name: oldName, version }, json: { name } }));
}

/** @param {GalleryClass} galleryClass */
export async function deleteClass(galleryClass) {
  const { name, shots, version } = galleryClass;
  const options = { title: `Delete ${quoteClass(name)}?`, content: [createPreview(galleryClass)], isDestructive: true };
  if (!(await showDialog({ ...options, confirmText: `Delete ${pluralize(shots.length, "shot")}` }))) return;
  await applyEdit("DELETE", name === null ? "background" : "classes", { query: { name, version } });
}

/** @type {(galleryClass: GalleryClass, shotId: number, warningReason: string | undefined) => Promise<void>} */
export async function showShot({ name, shots, version }, shotId, warningReason) {
  const isEditable = !document.body.classList.contains("read-only");
  const isLastShot = isEditable && name !== null && shots.length === 1;
  const isConfirmed = await showDialog({
    title: `A shot of ${quoteClass(name)}`,
    detail: [warningReason && `It ${warningReason}.`, isLastShot && "Deleting its only shot deletes the class."].filter(Boolean).join(" "),
    content: [createImage(`shots/${shotId}`, { view: "boxed" })],
    confirmText: isEditable ? "Delete shot" : undefined,
    isDestructive: true,
  });
  if (isConfirmed) await applyEdit("DELETE", `shots/${shotId}`, { query: { version } });
}
