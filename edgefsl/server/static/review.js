// The review queue: unknown and near-threshold crops or tracks, with buttons that enroll them.

/** @import { View } from "./dom.js" */
/** @import { ClassName, Report, ReviewItem } from "./types.js" */
import { buildTarget, sendReliably, watchList } from "./api.js";
import { askClassName } from "./dialogs.js";
import { createButton, createCloseButton, createElement, formatTime, getElement, pluralize, renderList, setText } from "./dom.js";
import { createImage } from "./images.js";
import { formatClassName } from "./names.js";
import { showReportToast } from "./reports.js";
import { applyEdit } from "./undo.js";

const MAX_COLLAPSED_COUNT = 3;

const list = getElement("review-items");
/** In display order. An item keeps its position until it is removed, so that a new one never takes a tap. @type {ReviewItem[]} */
let items = [];
let isExpanded = false;

/** @param {ReviewItem[]} newestItems */
export function setReviewItems(newestItems) {
  const shownItems = listShownItems().flatMap((shown) => newestItems.filter(({ id }) => id === shown.id));
  items = [...new Set([...shownItems, ...newestItems])];
  renderReview();
}

export const syncReview = watchList("review", setReviewItems);
const listShownItems = () => items.slice(0, isExpanded ? Infinity : MAX_COLLAPSED_COUNT);

function renderReview() {
  // The CSS ignores the pointer while a button is `settling`: it has just moved under a finger that aimed at another.
  const getOffset = (/** @type {HTMLElement} */ button) => `${button.offsetLeft} ${button.offsetTop}`;
  const listButtons = () => [...list.querySelectorAll("button")];
  const oldOffsets = new Map(listButtons().map((button) => [button, getOffset(button)]));
  const occupiedOffsets = new Set(oldOffsets.values());
  renderList(list, listShownItems(), ({ id }) => id, createItemView);
  for (const button of listButtons()) {
    const [oldOffset, offset] = [oldOffsets.get(button), getOffset(button)];
    if (oldOffset ? oldOffset !== offset : occupiedOffsets.has(offset)) button.classList.add("settling");
  }
  getElement("review-toggle").hidden = items.length <= MAX_COLLAPSED_COUNT;
  setText(getElement("review-toggle"), isExpanded ? "Show fewer" : `Show all ${items.length}`);
  getElement("review-empty").hidden = items.length > 0;
}

/** @type {(item: ReviewItem) => View<ReviewItem>} */
function createItemView(item) {
  const path = `review/${item.id}`;
  const createStrip = () => createElement("div", "strip", ...Array.from({ length: item.views }, (_, view) => createImage(`${path}/picture`, { view })));

  /** Disables the item while `request` runs, and then removes it. @param {() => Promise<void>} request */
  async function resolveItem(request) {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    await request().finally(() => (element.ariaBusy = null));
    setReviewItems(items.filter(({ id }) => id !== item.id));
  }

  /** @type {(name: ClassName, existing: boolean) => Promise<void>} */
  const fileItem = (name, existing) => resolveItem(async () => {
    /** @type {Awaited<ReturnType<typeof sendReliably<Report>>>} */
    const { result, edit } = await sendReliably("POST", path, { json: { ...buildTarget(name), existing } });
    showReportToast(result, edit);
  });

  async function askForClass() {
    const name = await askClassName({ title: "What is this?", content: [createStrip()], preferredNames: item.candidates, confirmText: "Teach" });
    if (name) await fileItem(name, false);
  }

  const [title, candidates] = [createElement("strong"), createElement("div", "candidates")];
  const origin = [item.zone ?? item.camera, formatTime(item.time), item.track !== null && pluralize(item.views, "view")];
  const element = createElement("li", item.track === null ? "" : "track",
    createElement("p", "", title, " ", createElement("span", "muted", origin.filter(Boolean).join(" · "))),
    createCloseButton("Dismiss", () => resolveItem(() => applyEdit("DELETE", path))),
    createStrip(),
    createElement("div", "choices", candidates,
      createElement("div", "button-row", createButton("Background", () => fileItem(null, false), "outline"), createButton("Other…", askForClass, "outline"))));
  return {
    element,
    update(newItem) {
      item = newItem;
      const isCloseCall = item.kind === "close-call";
      setText(title, isCloseCall ? "Close call" : "Unknown");
      renderList(candidates, item.candidates, String, (name) => ({ element: createButton(formatClassName(name), () => fileItem(name, true)) }));
      [...candidates.children].forEach((button, index) => button.classList.toggle("likely", isCloseCall && index === 0));
    },
  };
}

list.onanimationend = ({ target }) => target instanceof Element && target.classList.remove("settling");
getElement("review-toggle").onclick = () => {
  isExpanded = !isExpanded;
  renderReview();
};
