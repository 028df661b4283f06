// The live video, with the boxes of its zones and objects.

/** @import { Box, Camera, ClassName, Frame, Size, Status, Zone } from "./types.js" */
import { capitalizeText, createButton, createElement, getElement, renderList, setText } from "./dom.js";
import { formatLabel } from "./names.js";

/** @type {Record<string, string>} */
const OUTAGE_TITLES = { connecting: "Waiting for the camera", lost: "Camera lost", frozen: "Camera frozen", ended: "The video has ended" };

export const canvas = getElement("video", HTMLCanvasElement);
export const viewer = {
  /** The one that the user has selected. @type {string | undefined} */
  cameraName: undefined,
  /** @type {Camera | null} */
  camera: null,
  /** The one on the canvas, unless that shows a still. @type {Frame | null} */
  frame: null,
  isLive: false,
  /** "frozen" while the user teaches from a still, and "zone" while a touch draws a zone. @type {"live" | "frozen" | "zone"} */
  mode: "live",
};
/** The zone that is being recorded; null is the whole frame. @type {string | null | undefined} */
let recordingZoneName;

/** @type {(mode: typeof viewer.mode, hint?: string) => void} */
export function setViewerMode(mode, hint = "") {
  getElement("viewport").dataset.mode = viewer.mode = mode;
  getElement("add-zone").ariaPressed = String(mode === "zone");
  getElement("freeze").ariaPressed = String(mode === "frozen");
  setText(getElement("freeze"), mode === "frozen" ? "Resume" : "Freeze");
  setText(getElement("hint"), hint);
  if (mode !== "frozen") getElement("still-boxes").replaceChildren();
}

export const resumeVideo = () => setViewerMode("live");

/** @type {(element: HTMLElement, box: Box, frameSize: Size) => void} */
export function positionBox(element, [x, y, width, height], frameSize) {
  const formatX = (/** @type {number} */ length) => `${(100 * length) / frameSize.width}%`;
  const formatY = (/** @type {number} */ length) => `${(100 * length) / frameSize.height}%`;
  Object.assign(element.style, { left: formatX(x), top: formatY(y), width: formatX(width), height: formatY(height) });
  element.classList.toggle("at-right", x + width / 2 > 0.7 * frameSize.width); // so that its caption stays in the frame
  element.classList.toggle("at-top", y < 0.1 * frameSize.height);
}

/** Gives `element` the color of `label`, which depends only on its text. @type {(element: HTMLElement, label: ClassName) => void} */
export function setLabelColor(element, label) {
  const hash = [...(label ?? "")].reduce((sum, character) => Math.imul(sum ^ (character.codePointAt(0) ?? 0), 16777619), 7);
  element.classList.toggle("labeled", label !== null);
  element.style.setProperty("--hue", String((hash >>> 8) % 360));
}

/** @type {(jpeg: Blob, frameSize: Size, isCurrent: () => boolean) => Promise<boolean>} */
export async function drawImage(jpeg, { width, height }, isCurrent) {
  const bitmap = await createImageBitmap(jpeg);
  const isDrawn = isCurrent();
  if (isDrawn) {
    if (canvas.width !== bitmap.width || canvas.height !== bitmap.height) [canvas.width, canvas.height] = [bitmap.width, bitmap.height];
    canvas.getContext("2d")?.drawImage(bitmap, 0, 0);
    getElement("viewport").style.setProperty("--aspect-ratio", String(width / height));
  }
  bitmap.close();
  return isDrawn;
}

/** Draws a frame with its own objects, so that the boxes never lag behind the video. @type {(frame: Frame, jpeg: Blob) => Promise<void>} */
export async function drawFrame(frame, jpeg) {
  if (!(await drawImage(jpeg, frame, () => viewer.mode !== "frozen"))) return;
  viewer.frame = frame;
  renderObjects(frame);
}

/** @param {Pick<Frame, "objects" | "width" | "height">} frame */
function renderObjects(frame) {
  renderList(getElement("object-boxes"), frame.objects, ({ track }) => track, () => ({ element: createElement("div", "box object", createElement("span")) }));
  frame.objects.forEach(({ box, label }, index) => {
    const element = /** @type {HTMLElement} */ (getElement("object-boxes").children[index]);
    positionBox(element, box, frame);
    setLabelColor(element, label);
    setText(/** @type {HTMLElement} */ (element.firstChild), formatLabel(label));
  });
}

/** @param {Zone} zone */
function formatZoneCaption({ zone, label, score, counts }) {
  const result = counts ? `${counts.current} in view` : score === null ? "" : formatLabel(label);
  return [zone, zone === recordingZoneName ? "recording" : result].filter(Boolean).join(" · ");
}

/** @type {(zones: Zone[], recordingBox: Box | null) => void} */
function renderZoneBoxes(zones, recordingBox) {
  const { frame } = viewer;
  renderList(getElement("zone-boxes"), frame ? zones : [], ({ zone }) => zone, ({ box }) => {
    const caption = createElement("span");
    const element = createElement("div", box ? "box zone" : "box zone whole-frame", caption);
    return {
      element,
      update(zone) {
        if (zone.box && viewer.frame) positionBox(element, zone.box, viewer.frame);
        setText(caption, formatZoneCaption(zone));
        element.classList.toggle("labeled", zone.label !== null);
        element.classList.toggle("recording", zone.zone === recordingZoneName);
      },
    };
  });
  getElement("recording-box").hidden = !recordingBox || recordingZoneName === undefined;
  if (recordingBox && frame) positionBox(getElement("recording-box"), recordingBox, frame);
}

/** Covers the video with a message, and removes the results, which are out of date. @type {(title: string, detail?: string) => void} */
export function showOutage(title, detail = "") {
  [viewer.isLive, viewer.frame] = [false, null];
  getElement("outage").hidden = viewer.mode === "frozen";
  setText(getElement("outage-title"), title);
  setText(getElement("outage-detail"), detail);
  setText(getElement("performance"), "");
  renderObjects({ objects: [], width: 1, height: 1 });
  renderZoneBoxes([], null);
}

/** @type {(status: Status, camera: Camera, isLearning: boolean, recordingBox: Box | null) => void} */
export function renderViewer({ cameras, stalled }, camera, isLearning, recordingBox) {
  viewer.camera = camera;
  renderList(getElement("cameras"), cameras, ({ name }) => `${cameras.length} ${name}`, ({ name }) => {
    if (cameras.length === 1) return { element: createElement("h2", "", name) };
    const element = createButton(name, () => {
      viewer.cameraName = name;
      resumeVideo();
      showOutage("Connecting to the camera");
    });
    return { element, update: () => (element.ariaPressed = String(name === viewer.camera?.name)) };
  });
  getElement("add-zone").hidden = camera.zones_fixed;
  const outageTitle = stalled ? "Recognition has stalled" : OUTAGE_TITLES[camera.state];
  if (outageTitle || (!viewer.frame && viewer.mode !== "frozen")) {
    return showOutage(outageTitle ?? "Waiting for the camera", capitalizeText(camera.message ?? ""));
  }
  getElement("outage").hidden = viewer.isLive = true;
  const frameRate = camera.still ? "still" : `${Math.round(camera.fps)} fps`;
  setText(getElement("performance"), isLearning ? "learning…" : `${frameRate} · ${Math.round(camera.latency_ms)} ms`);
  renderZoneBoxes(camera.zones, recordingBox);
}

/** Highlights the zone named `zoneName`: null is the whole frame, and undefined clears the highlight. @param {string | null | undefined} zoneName */
export function highlightRecordingZone(zoneName) {
  recordingZoneName = zoneName;
  getElement("viewport").classList.toggle("recording", zoneName !== undefined);
  renderZoneBoxes(viewer.camera?.zones ?? [], null);
}
