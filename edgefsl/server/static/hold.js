// Enrollment from the camera while a button is held, and the steps that lead a new user through the background.

/** @import { Severity } from "./dom.js" */
/** @import { Camera, ClassName } from "./types.js" */
import { buildTarget, device, requireApiError, sendReliably } from "./api.js";
import { createElement, getElement, renderList, setText, sleep } from "./dom.js";
import { bindNameField, classesByName } from "./names.js";
import { addReportCard } from "./reports.js";
import { addEditListener } from "./undo.js";
import { highlightRecordingZone, resumeVideo, viewer } from "./viewer.js";

const MIN_HOLD_MS = 400; // a shorter press is treated as accidental
const MAX_HOLD_MS = 30_000;
const PROGRESS_INTERVAL_MS = 100;

/** @typedef {{ seconds: number, shots?: number, instruction: string }} Take */
/** @type {Take} */
const CLASS_TAKE = { seconds: 5, instruction: "Turn it slowly, and move it nearer and further." };
/** @type {Take} */
const BACKGROUND_TAKE = { seconds: 5, instruction: "Show only what must stay unknown: the empty scene, your bare hand." };
/** @type {(Take & { buttonText: string })[]} */
const GUIDE_STEPS = [
  { seconds: 1, shots: 3, buttonText: "Hold for the empty scene", instruction: "First, what must stay unknown. Clear the scene: no object, no hands." },
  { seconds: 3, shots: 9, buttonText: "Hold for your bare hand", instruction: "Now move your bare hand about, as if it held the object." },
];
const IDLE_INSTRUCTION = "Type a name. Then hold the button for five seconds, while you turn the object.";

const zoneSelect = getElement("enrollment-zone", HTMLSelectElement);
export const nameField = bindNameField(getElement("class-name", HTMLInputElement), getElement("class-hints"), { maxCount: 4 });
/** The id of the recording in progress, or 0. */
export let recordingId = 0;
/** Ends the hold in progress at a `performance.now()` time, or discards it for null. @type {((time: number | null) => void) | null} */
let releaseHold = null;
let isBusy = false;
let [isGuideSkipped, isHandPending] = [false, false];
/** @type {HTMLElement | undefined} */
let lastCardElement;

/** @type {(text: string, severity?: Severity) => void} */
const showInstruction = (text, severity = "") => setText(getElement("instruction"), text, severity);

function getGuideStep() {
  if (isGuideSkipped || classesByName.size > Number(classesByName.has(null))) return undefined;
  return isHandPending ? GUIDE_STEPS[1] : classesByName.has(null) ? undefined : GUIDE_STEPS[0];
}

function renderGuide() {
  if (isBusy) return;
  const step = getGuideStep();
  for (const id of ["guide-row", "skip-guide"]) getElement(id).hidden = !step;
  for (const id of ["class-row", "record-background"]) getElement(id).hidden = Boolean(step);
  setText(getElement("guide-progress"), step ? `the background, step ${GUIDE_STEPS.indexOf(step) + 1} of ${GUIDE_STEPS.length}` : "");
  setText(getElement("record-guide"), step?.buttonText ?? "");
  showInstruction(step?.instruction ?? IDLE_INSTRUCTION);
}

/** @param {Camera} camera */
export function renderZoneOptions(camera) {
  const names = camera.zones.flatMap(({ zone }) => zone ?? []);
  renderList(zoneSelect, names, String, (name) => ({ element: Object.assign(createElement("option", "", name), { value: name }) }));
  getElement("enrollment-zone-label").hidden = names.length < 2;
}

/**
 * Shows the progress of a hold on `button`. Resolves to the time of the release, or to null if the hold is canceled.
 * @type {(button: HTMLElement, take: Take, pressTime: number) => Promise<number | null>}
 */
async function waitForRelease(button, { seconds, instruction }, pressTime) {
  const buttonText = button.textContent;
  const renderProgress = () => {
    const elapsedMs = performance.now() - pressTime;
    setText(button, `Recording ${(elapsedMs / 1000).toFixed(1)} s`);
    button.style.setProperty("--progress", `${elapsedMs / seconds / 10}%`);
    if (elapsedMs >= MAX_HOLD_MS) releaseHold?.(pressTime + MAX_HOLD_MS);
  };
  const timer = setInterval(renderProgress, PROGRESS_INTERVAL_MS);
  button.classList.add("pressed");
  highlightRecordingZone(zoneSelect.value || null);
  showInstruction(instruction);
  const releaseTime = await new Promise((resolve) => (releaseHold = resolve));
  [releaseHold, recordingId] = [null, 0];
  clearInterval(timer);
  setText(button, buttonText);
  button.classList.remove("pressed");
  highlightRecordingZone(undefined);
  return releaseTime !== null && releaseTime - pressTime >= MIN_HOLD_MS ? releaseTime : null;
}

/**
 * Records from the press to the release. Both are sent as times on the device's clock, so the delay of the requests does
 * not matter. Resolves to false if the press is too short or is canceled.
 * @type {(button: HTMLElement, name: ClassName, take: Take, pressTime: number) => Promise<boolean>}
 */
async function recordHold(button, name, take, pressTime) {
  const { clockOffsetMs } = device;
  const json = { ...buildTarget(name), camera: viewer.camera?.name, zone: zoneSelect.value || null, shots: take.shots };
  const released = waitForRelease(button, take, pressTime);
  if ((await Promise.race([released, sleep(MIN_HOLD_MS)])) === null) return false;
  /** @type {Promise<{ result: { id: number } }>} */
  const started = sendReliably("POST", "recordings", { json: { ...json, start: (pressTime + clockOffsetMs) / 1000 } });
  started.then(({ result }) => (recordingId = releaseHold ? result.id : 0), () => releaseHold?.(performance.now()));
  const releaseTime = await released;
  if (releaseTime === null) {
    await started.then(({ result }) => sendReliably("DELETE", `recordings/${result.id}`));
    return false;
  }
  lastCardElement?.remove();
  const card = addReportCard();
  lastCardElement = card.element;
  card.setMessage("Learning…");
  try {
    const path = `recordings/${(await started).result.id}/finish`;
    /** @type {Awaited<ReturnType<typeof sendReliably<import("./types.js").Report>>>} */
    const { result, edit } = await sendReliably("POST", path, { query: { end: (releaseTime + clockOffsetMs) / 1000 } });
    card.setReport(result, edit);
    isHandPending = take === GUIDE_STEPS[0];
    if (isHandPending && edit) addEditListener(edit, (end) => void (isHandPending &&= end !== "undone"));
  } catch (error) {
    card.setMessage(requireApiError(error).message, "error");
  }
  return true;
}

/** Records while a pointer or key holds the button `id`. @type {(id: string, getName: () => ClassName, getTake: () => Take) => void} */
function bindHoldButton(id, getName, getTake) {
  const button = getElement(id);
  /** @param {Event} event */
  async function handlePress({ timeStamp }) {
    const name = getName();
    if (isBusy) return;
    if (!viewer.isLive) return showInstruction("There is no live video to teach from.", "warning");
    if (name === "") {
      getElement("class-name").focus();
      return showInstruction("Type a name first.", "warning");
    }
    resumeVideo();
    getElement("enrollment").ariaBusy = String((isBusy = true));
    let isRecorded = false;
    try {
      isRecorded = await recordHold(button, name, getTake(), timeStamp);
    } finally {
      getElement("enrollment").ariaBusy = String((isBusy = false));
      renderGuide();
    }
    if (!isRecorded) showInstruction("Nothing was taught. Keep the button pressed for a few seconds.", "warning");
  }
  const isActivationKey = (/** @type {KeyboardEvent} */ { key }) => key === " " || key === "Enter";
  button.onpointerdown = (event) => {
    if (event.button !== 0) return;
    event.preventDefault(); // keeps the focus: closing the on-screen keyboard would shift the layout
    button.setPointerCapture(event.pointerId);
    handlePress(event);
  };
  button.onkeydown = (event) => void (isActivationKey(event) && handlePress(event));
  button.onkeyup = (event) => void (isActivationKey(event) && releaseHold?.(event.timeStamp));
  button.onpointerup = button.onblur = ({ timeStamp }) => releaseHold?.(timeStamp);
  button.onpointercancel = () => releaseHold?.(null);
  button.oncontextmenu = (event) => event.preventDefault();
}

bindHoldButton("record-class", nameField.getName, () => CLASS_TAKE);
bindHoldButton("record-background", () => null, () => BACKGROUND_TAKE);
bindHoldButton("record-guide", () => null, () => getGuideStep() ?? BACKGROUND_TAKE);
getElement("skip-guide").onclick = () => {
  isGuideSkipped = true;
  renderGuide();
};
addEventListener("blur", ({ timeStamp }) => releaseHold?.(timeStamp));
addEventListener("classeschange", () => {
  nameField.renderHints();
  renderGuide();
});
