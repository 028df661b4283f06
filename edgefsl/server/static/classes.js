// The class list, with shots and warnings.

/** @import { View } from "./dom.js" */
/** @import { ClassName, ClassWarning, Gallery, GalleryClass } from "./types.js" */
import { watchList } from "./api.js";
import { createMergeButton, deleteClass, renameClass, selectMergeTarget, showShot } from "./class_edits.js";
import { createButton, createElement, getElement, pluralize, renderList, setText } from "./dom.js";
import { createThumbnail } from "./images.js";
import { classesByName, createNameFilter, foldCase, formatClassName, listClassNames } from "./names.js";

const MAX_SMALL_GALLERY_COUNT = 6; // classes; up to this many start expanded, and need no search field
const MIN_LARGE_GALLERY_COUNT = 200; // from this many, the browser skips the layout of rows that are out of view
const COVER_SHOT_COUNT = 4;
const SHOT_PAGE_SIZE = 24;
const MIN_CONFUSED_FRACTION = 0.25; // of a class's shots; fewer are only outlined
const MAX_MERGE_OFFER_COUNT = 2;

const filterInput = getElement("class-filter", HTMLInputElement);
const collator = new Intl.Collator(undefined, { numeric: true });
/** @type {Map<ClassName, ClassWarning>} */
let warningsByName = new Map();
/** @type {Map<string, string[]>} */
let namesByFoldedName = new Map();

export const syncClasses = watchList("classes", (/** @type {Gallery} */ { classes, background, background_version }) => {
  classesByName.clear();
  for (const entry of classes.sort((left, right) => collator.compare(left.name, right.name))) classesByName.set(entry.name, entry);
  if (background.length) classesByName.set(null, { name: null, shots: background, version: background_version });
  namesByFoldedName = Map.groupBy(listClassNames(), foldCase);
  getElement("classes-empty").hidden = classes.length > 0;
  renderClasses();
  dispatchEvent(new Event("classeschange"));
});

export const syncWarnings = watchList("warnings", (/** @type {ClassWarning[]} */ warnings) => {
  warningsByName = new Map(warnings.map((warning) => [warning.name, warning]));
  renderClasses();
}, { cached: true });

export function clearClasses() {
  classesByName.clear();
  warningsByName.clear();
  renderClasses();
}

function renderClasses() {
  const [classCount, isMatch] = [listClassNames().length, createNameFilter(filterInput.value)];
  const matches = [...classesByName.values()].filter(({ name }) => isMatch(name ?? "background"));
  const matchCount = matches.filter(({ name }) => name !== null).length;
  filterInput.hidden = classCount <= MAX_SMALL_GALLERY_COUNT && !filterInput.value;
  setText(getElement("class-count"), (matchCount < classCount ? `${matchCount} of ` : "") + pluralize(classCount, "class"));
  getElement("classes").classList.toggle("large", classCount >= MIN_LARGE_GALLERY_COUNT);
  renderList(getElement("classes"), matches, ({ name }) => name, ({ name }) => createClassView(name, classCount));
}

/** Returns a class's warning as a tag and in full, the classes to offer a merge with, and the reasons by shot id. @param {GalleryClass} galleryClass */
function describeWarning({ name, shots }) {
  const warning = warningsByName.get(name);
  const variants = name === null ? [] : (namesByFoldedName.get(foldCase(name)) ?? []).filter((other) => other !== name);
  const confusions = Object.entries(warning?.confused_with ?? {}).filter(([other, count]) => classesByName.has(other) && count >= MIN_CONFUSED_FRACTION * shots.length);
  const confusedNames = confusions.sort((left, right) => right[1] - left[1]).map(([other]) => other);
  const reasons = new Map(warning?.doubts.filter(({ shot }) => shots.includes(shot)).map(({ shot, reason }) => [shot, reason]));
  const quoteNames = (/** @type {string[]} */ names) => names.map((other) => `“${other}”`).join(", ");
  const parts = [
    variants.length > 0 && ["Same name", `Its name differs only in case from ${quoteNames(variants)}.`],
    confusedNames.length > 0 && [
      "Confused", `Confused with ${quoteNames(confusedNames)}. If it is the same object, merge them; if not, add shots that show how they differ.`,
    ],
    warning?.few_views && ["Few views", "Few distinct views: teach it again from other angles."],
    reasons.size > 0 && ["Check shots", `Check the ${reasons.size > 1 ? `${reasons.size} outlined shots` : "outlined shot"}.`],
  ].filter((part) => Array.isArray(part));
  const mergeTargets = [...new Set([...variants, ...confusedNames])].slice(0, MAX_MERGE_OFFER_COUNT);
  return { tag: parts[0]?.[0] ?? "", text: parts.map((part) => part[1]).join(" "), mergeTargets, reasons };
}

/** @type {(name: ClassName, classCount: number) => View<GalleryClass>} */
function createClassView(name, classCount) {
  const title = name === null ? createElement("em", "", "Background") : createElement("strong", "", formatClassName(name));
  const [covers, count, tag] = [createElement("span", "covers"), createElement("span", "muted"), createElement("span", "tag")];
  const summary = createElement("summary", "", createElement("span", "class-title", title, count, tag), covers);
  const details = Object.assign(createElement("details", "", summary), { open: classCount <= MAX_SMALL_GALLERY_COUNT });
  const element = createElement("li", "", details);
  let [hasCovers, renderedKey] = [classCount < MIN_LARGE_GALLERY_COUNT, ""];
  /** @type {(() => void) | undefined} */
  let renderBody;
  /** @type {GalleryClass} */
  let shownClass;

  function renderRow() {
    const { shots, version } = shownClass;
    const tagText = describeWarning(shownClass).tag;
    hasCovers ||= !getElement("classes").classList.contains("large");
    const key = `${version} ${tagText} ${hasCovers}`;
    if (key !== renderedKey) {
      renderedKey = key;
      setText(count, pluralize(shots.length, "shot"));
      setText(tag, tagText, "warning");
      if (hasCovers) renderList(covers, shots.slice(0, COVER_SHOT_COUNT), Number, (shotId) => ({ element: createThumbnail(shotId) }));
    }
    if (details.open) (renderBody ??= appendClassBody(details, () => shownClass))();
  }
  details.ontoggle = renderRow;
  element.addEventListener("contentvisibilityautostatechange", (event) => {
    if (hasCovers || /** @type {ContentVisibilityAutoStateChangeEvent} */ (event).skipped) return;
    hasCovers = true; // only now, since the browser tests every unloaded image against the viewport in each frame
    renderRow();
  });
  return {
    element,
    update(galleryClass) {
      shownClass = galleryClass;
      renderRow();
    },
  };
}

/** Appends a class's shots and buttons to `parent`, and returns the function that redraws them. @type {(parent: HTMLElement, getClass: () => GalleryClass) => () => void} */
function appendClassBody(parent, getClass) {
  const { name } = getClass();
  const [shotList, message, offers] = [createElement("div", "shots"), createElement("p"), createElement("div", "actions editing")];
  const warningBox = createElement("div", "message", message, offers);
  let shownCount = SHOT_PAGE_SIZE;
  const moreButton = createButton("", () => {
    shownCount *= 4;
    renderBody();
  });
  const actions = createElement("div", "actions editing",
    name !== null && createButton("Rename", () => renameClass(getClass())),
    name !== null && createButton("Merge…", () => selectMergeTarget(getClass())),
    createButton("Delete", () => deleteClass(getClass())));
  warningBox.dataset.severity = "warning";
  parent.append(createElement("div", "class-body", shotList, moreButton, actions, warningBox)); // a late warning moves no button

  function renderBody() {
    const [{ shots }, { text, mergeTargets, reasons }] = [getClass(), describeWarning(getClass())];
    const shownIds = shots.toReversed().filter((shotId, index) => index < shownCount || reasons.has(shotId));
    renderList(shotList, shownIds, Number, (shotId) => {
      const element = createButton(createThumbnail(shotId), () => showShot(getClass(), shotId, describeWarning(getClass()).reasons.get(shotId)));
      return { element: Object.assign(element, { ariaLabel: `Shot ${shotId}` }) };
    });
    shownIds.forEach((shotId, index) => shotList.children[index]?.classList.toggle("flagged", reasons.has(shotId)));
    moreButton.hidden = shownIds.length === shots.length;
    setText(moreButton, `Show more of the ${shots.length} shots`);
    warningBox.hidden = !text;
    setText(message, text);
    if (name !== null) renderList(offers, mergeTargets, String, (target) => ({ element: createMergeButton(name, target) }));
  }
  return renderBody;
}

filterInput.oninput = renderClasses;
