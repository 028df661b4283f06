// Dragging a box on the video. A touch drag scrolls the page, unless the viewer's mode is for drawing.

/** @import { Box, Size } from "./types.js" */
import { getElement } from "./dom.js";
import { positionBox, viewer } from "./viewer.js";

const MIN_DRAG_DISTANCE = 10; // CSS pixels on each axis; a shorter drag is a tap

/** @typedef {{ getFrameSize: () => Size | null, onSelect: (box: Box) => Promise<void> }} DragTarget */
/** What a drag selects, by the viewer's mode. A frame size of null disables it. @type {Partial<Record<typeof viewer.mode, DragTarget>>} */
export const dragTargets = {};

const [viewport, selection] = [getElement("viewport"), getElement("selection")];
/** @type {{ start: PointerEvent, frameSize: Size, target: DragTarget } | null} */
let drag = null;

/** Returns the box from `start` to `end`, clamped to the frame, or null if it is too small. @type {(start: PointerEvent, end: PointerEvent, frameSize: Size) => Box | null} */
function getDragBox(start, end, { width, height }) {
  if (Math.min(Math.abs(end.pageX - start.pageX), Math.abs(end.pageY - start.pageY)) < MIN_DRAG_DISTANCE) return null;
  const bounds = viewport.getBoundingClientRect();
  const scaleFraction = (/** @type {number} */ fraction, /** @type {number} */ length) => Math.round(Math.min(1, Math.max(0, fraction)) * length);
  const xs = [start, end].map(({ pageX }) => scaleFraction((pageX - scrollX - bounds.left) / bounds.width, width));
  const ys = [start, end].map(({ pageY }) => scaleFraction((pageY - scrollY - bounds.top) / bounds.height, height));
  const [x, y] = [Math.min(...xs), Math.min(...ys)];
  return Math.max(...xs) > x && Math.max(...ys) > y ? [x, y, Math.max(...xs) - x, Math.max(...ys) - y] : null;
}

viewport.onpointerdown = (start) => {
  const target = dragTargets[viewer.mode];
  const frameSize = target?.getFrameSize();
  const isScroll = start.pointerType === "touch" && viewer.mode === "live";
  drag = target && frameSize && start.button === 0 && start.isPrimary && !isScroll ? { start, frameSize, target } : null;
};
viewport.onpointermove = (event) => {
  const box = drag && event.buttons && getDragBox(drag.start, event, drag.frameSize);
  if (!drag || !box) return;
  viewport.setPointerCapture(event.pointerId); // only now, so that a tap still reaches a proposed box
  positionBox(selection, box, drag.frameSize);
  selection.hidden = false;
};
viewport.onpointerup = async (event) => {
  if (!drag) return;
  const [box, { target }] = [getDragBox(drag.start, event, drag.frameSize), drag];
  drag = null;
  try {
    if (box) await target.onSelect(box);
  } finally {
    selection.hidden = true;
  }
};
viewport.onpointercancel = () => {
  drag = null;
  selection.hidden = true;
};
