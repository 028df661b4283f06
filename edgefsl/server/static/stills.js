// Teaching from a frozen frame: a tap on a proposed box, or a drag, names an object.

/** @import { Box, Detection, Report, Still } from "./types.js" */
import { sendReliably } from "./api.js";
import { askClassName } from "./dialogs.js";
import { createButton, createElement, getElement, setText } from "./dom.js";
import { formatClassName } from "./names.js";
import { showReportToast } from "./reports.js";
import { dragTargets } from "./selection.js";
import { addEditListener } from "./undo.js";
import { canvas, drawImage, positionBox, resumeVideo, setLabelColor, setViewerMode, viewer } from "./viewer.js";

/** null while it is being requested. @type {Still | null} */
let still = null;
let freezeCount = 0;

async function freezeVideo() {
  const [json, freezeNumber] = [{ camera: viewer.camera?.name, frame: viewer.frame?.index }, ++freezeCount];
  const isCurrent = () => viewer.mode === "frozen" && freezeNumber === freezeCount;
  still = null;
  setViewerMode("frozen", "Finding objects…");
  try {
    /** @type {{ result: Still }} */
    const { result } = await sendReliably("POST", "stills", { json });
    // The device's own copy replaces the canvas, so that the boxes are chosen on the frame that will be stored.
    if (!(await drawImage((await sendReliably("GET", `stills/${result.id}/picture`)).body, result, isCurrent))) return;
    still = result;
    setViewerMode("frozen", result.objects.length ? "Tap a box, or drag around an object" : "Drag around an object");
    const getArea = (/** @type {Detection} */ { box }) => box[2] * box[3];
    for (const object of result.objects.sort((left, right) => getArea(right) - getArea(left))) addBox(result, object); // small ones on top
  } catch (error) {
    if (isCurrent()) resumeVideo();
    throw error;
  }
}

/** Adds a box to the still. Returns its element, and a function that asks for its name and enrolls it. @param {Still} frame @param {Detection} object */
function addBox(frame, { box, label, nearest }) {
  const caption = createElement("span");
  const button = Object.assign(createButton("", nameObject), { ariaLabel: `Name the object at ${box.slice(0, 2).map(Math.round).join(", ")}` });
  const element = createElement("div", "box object proposal", button, caption);
  /** @type {(text: string, name: string | null, isTaken: boolean) => void} */
  function setState(text, name, isTaken) {
    setText(caption, text);
    setLabelColor(element, name);
    element.classList.toggle("enrolled", (button.disabled = isTaken));
  }
  const resetState = () => setState(label === null ? "" : formatClassName(label), label, false);

  async function nameObject() {
    const content = [cropCanvas(frame, box)];
    const name = await askClassName({ title: "What is this?", content, preferredNames: nearest ? [nearest] : [], confirmText: "Teach" });
    if (!name) return false;
    setState("learning…", null, true);
    try {
      /** @type {Awaited<ReturnType<typeof sendReliably<Report>>>} */
      const { result, edit } = await sendReliably("POST", `stills/${frame.id}/objects`, { json: { name, box: box.map((value) => Math.max(0, Math.round(value))) } });
      setState(`✓ ${formatClassName(name)}`, name, true);
      showReportToast(result, edit);
      if (edit) addEditListener(edit, (end) => end === "undone" && resetState());
      return true;
    } catch (error) {
      resetState();
      throw error;
    }
  }
  resetState();
  positionBox(element, box, frame);
  getElement("still-boxes").append(element);
  return { element, nameObject };
}

/** @type {(frame: Still, box: Box) => HTMLCanvasElement} */
function cropCanvas(frame, box) {
  const [x = 0, y = 0, width = 1, height = 1] = box.map((value) => (value * canvas.width) / frame.width);
  const crop = Object.assign(createElement("canvas"), { width: Math.ceil(width), height: Math.ceil(height) });
  crop.getContext("2d")?.drawImage(canvas, -x, -y);
  return crop;
}

dragTargets.frozen = {
  getFrameSize: () => still,
  async onSelect(box) {
    if (!still) return;
    const { element, nameObject } = addBox(still, { box, label: null, nearest: null });
    if (!(await nameObject())) element.remove();
  },
};
getElement("freeze").onclick = () => (viewer.mode === "frozen" ? resumeVideo() : viewer.isLive && freezeVideo());
