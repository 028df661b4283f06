// Thumbnails. They load a few at a time and only near the viewport, which leaves the link to the feed and to writes.

/** @import { Query } from "./api.js" */
import { buildUrl } from "./api.js";
import { createElement } from "./dom.js";

const MAX_ACTIVE_COUNT = 3;
const LOAD_TIMEOUT_MS = 15_000;
const RETRY_DELAY_MS = 2000;

/** The images that are near the viewport and have not started to load. @type {Set<HTMLImageElement>} */
const waitingImages = new Set();
let activeCount = 0;

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!(target instanceof HTMLImageElement)) continue;
    if (isIntersecting) waitingImages.add(target);
    else waitingImages.delete(target);
  }
  loadWaitingImages();
}, { rootMargin: "300px" });

function loadWaitingImages() {
  for (const image of [...waitingImages].sort((left, right) => Number(isInDialog(right)) - Number(isInDialog(left)))) {
    if (activeCount === MAX_ACTIVE_COUNT) return;
    waitingImages.delete(image);
    observer.unobserve(image);
    loadImage(image);
  }
}

/** @param {HTMLImageElement} image */
const isInDialog = (image) => image.closest("dialog") !== null;

/** @param {HTMLImageElement} image */
async function loadImage(image) {
  activeCount += 1;
  const isLoaded = await new Promise((resolve) => {
    Object.assign(image, { onload: () => resolve(true), onerror: () => resolve(false), src: image.dataset.url });
    setTimeout(resolve, LOAD_TIMEOUT_MS, false);
  });
  activeCount -= 1;
  if (!isLoaded) {
    image.removeAttribute("src");
    setTimeout(() => observer.observe(image), RETRY_DELAY_MS);
  }
  loadWaitingImages();
}

/** Returns a decorative image, which is retried until it has loaded. @type {(path: string, query: Query) => HTMLImageElement} */
export function createImage(path, query) {
  const image = Object.assign(createElement("img"), { alt: "", draggable: false });
  image.dataset.url = buildUrl(path, query);
  observer.observe(image);
  return image;
}

/** @param {number} shotId */
export const createThumbnail = (shotId) => createImage(`shots/${shotId}`, { view: "thumbnail" });
