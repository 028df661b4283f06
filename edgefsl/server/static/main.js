// Polls the feed, one request at a time, and dispatches each response to the panels.

/** @import { Severity } from "./dom.js" */
/** @import { Feed, Sink, Status } from "./types.js" */
import "./gestures.js";
import "./stills.js";
import "./uploads.js";
import { ApiError, device, failedPaths, sendRequest } from "./api.js";
import { clearClasses, syncClasses, syncWarnings } from "./classes.js";
import { closeDialog } from "./dialogs.js";
import { createElement, getElement, pluralize, renderList, setText, sleep } from "./dom.js";
import { clearEvents, renderEvent } from "./events.js";
import { recordingId, renderZoneOptions } from "./hold.js";
import { renderReadouts } from "./readouts.js";
import { setReviewItems, syncReview } from "./review.js";
import { clearEdits, showToast, syncEdits } from "./undo.js";
import { drawFrame, renderViewer, resumeVideo, showOutage, viewer } from "./viewer.js";

const RETRY_DELAY_MS = 1000;
const DELAYED_POLL_MS = 3000; // from which the picture no longer counts as live
const [SLOW_POLL_MS, FAST_POLL_MS] = [1000, 350]; // a frame's poll, above and below which its size changes
const CLOCK_SAMPLE_COUNT = 40;
/** @type {Record<string, string>} */
const SINK_NAMES = { mqtt: "MQTT", webhook: "Webhook", log: "Event log", stdout: "Standard output" };

let [lastSequence, isLinkSlow] = [0, false];
/** @type {number[]} */
let clockOffsets = [];

/** @type {(text: string, severity: Severity) => void} */
const setBadge = (text, severity) => setText(getElement("connection"), text, severity);

/** @param {Sink} sink */
const formatSinkError = ({ sink, problem, dropped }) =>
  [`${SINK_NAMES[sink] ?? sink}:`, problem, dropped && `${pluralize(dropped, "event")} dropped.`].filter(Boolean).join(" ");

/** @param {Status} status */
function listAlerts({ follow, gallery_id, sinks }) {
  return [
    follow && `This device follows ${follow.source}, and runs gallery ${gallery_id}. Teach and edit on the publisher.`,
    follow?.problem && `The gallery may be out of date: ${follow.problem}`,
    ...sinks.filter(({ problem, dropped }) => problem || dropped).map(formatSinkError),
  ].flatMap((text) => text || []);
}

/** @type {(status: Status, pollMs: number) => [string, Severity]} */
function formatHealth({ stalled, cameras }, pollMs) {
  const offlineCount = cameras.filter(({ state }) => state !== "online").length;
  if (stalled) return ["Stalled", "error"];
  if (offlineCount) return [`${pluralize(offlineCount, "camera")} offline`, "warning"];
  if (failedPaths.size) return ["Reloading lists", "warning"];
  return pollMs >= DELAYED_POLL_MS ? ["Delayed", "warning"] : ["Live", "success"];
}

/** Forgets what the previous server process showed, since its ids mean nothing to the next. @param {string} instance */
function resetPage(instance) {
  [device.instance, lastSequence, clockOffsets, viewer.frame] = [instance, 0, [], null];
  if (document.querySelector("dialog[open]") || viewer.mode === "frozen") showToast("The device has restarted. Start what you were doing again.", "warning");
  closeDialog();
  resumeVideo();
  clearEvents();
  clearEdits();
  clearClasses();
  setReviewItems([]);
}

async function pollFeed() {
  const { cameraName, frame, mode } = viewer;
  const query = { camera: cameraName, frame: frame?.serial, event: lastSequence, reduced: isLinkSlow || mode === "frozen", recording: recordingId };
  const [startTime, timer] = [performance.now(), setTimeout(setBadge, DELAYED_POLL_MS, "Delayed", "warning")];
  const { body } = await sendRequest("GET", "feed", { query }).finally(() => clearTimeout(timer));
  const endTime = performance.now();
  const bytes = new Uint8Array(await body.arrayBuffer());
  const lineLength = bytes.indexOf(10);
  /** @type {Feed} */
  const feed = JSON.parse(new TextDecoder().decode(bytes.subarray(0, lineLength)));
  if (feed.instance !== device.instance) {
    const isRestart = device.instance !== "";
    resetPage(feed.instance);
    if (isRestart) return; // the query referred to the previous process
  }
  // The reply is older than its arrival, so each sample is a lower bound: a hold never ends later than its release.
  clockOffsets = [1000 * feed.clock - endTime, ...clockOffsets].slice(0, CLOCK_SAMPLE_COUNT);
  device.clockOffsetMs = Math.max(...clockOffsets);
  if (cameraName !== viewer.cameraName) return;
  if (feed.frame) {
    isLinkSlow = endTime - startTime > (isLinkSlow ? FAST_POLL_MS : SLOW_POLL_MS);
    await drawFrame(feed.frame, new Blob([bytes.subarray(lineLength + 1)]));
  }
  renderFeed(feed, endTime - startTime);
}

/** @type {(feed: Feed, pollMs: number) => void} */
function renderFeed({ status, events, stored_revision, warning_revision, edit_revision, recording_box }, pollMs) {
  const camera = status.cameras.find(({ name }) => name === viewer.cameraName) ?? status.cameras[0];
  document.body.classList.toggle("detect", status.detect);
  document.body.classList.toggle("read-only", status.follow !== null);
  setText(getElement("device"), status.device);
  setBadge(...formatHealth(status, pollMs));
  renderList(getElement("alerts"), listAlerts(status), String, (text) => ({ element: createElement("p", "message", text) }));
  renderViewer(status, camera, stored_revision !== status.gallery_revision, recording_box);
  renderReadouts(camera, status.threshold, !status.stalled);
  renderZoneOptions(camera);
  events.forEach(renderEvent);
  lastSequence = events.at(-1)?.sequence ?? lastSequence;
  syncClasses(stored_revision);
  syncEdits(edit_revision);
  syncReview([status.review_revision, status.gallery_revision]);
  if (warning_revision !== null) syncWarnings(warning_revision);
}

async function runFeed() {
  for (let failureCount = 0; ; ) {
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    const startTime = performance.now();
    try {
      await pollFeed();
      failureCount = 0;
    } catch (error) {
      const status = error instanceof ApiError ? error.status : void reportError(error);
      if (status === 401) return location.reload(); // replaces the data with the page that asks for the token
      if (status === 404) viewer.cameraName = undefined;
      if (++failureCount === 1 && !status && performance.now() - startTime < DELAYED_POLL_MS) continue; // a proxy may close any one connection
      setBadge("Reconnecting", "error");
      showOutage("Connecting to the device", status && error instanceof Error ? error.message : "");
      if (viewer.camera) renderReadouts(viewer.camera, 1, false);
      await sleep(RETRY_DELAY_MS);
    }
  }
}

addEventListener("unhandledrejection", (event) => {
  if (!(event.reason instanceof ApiError)) return;
  event.preventDefault();
  showToast(event.reason.message, "error");
});
history.replaceState(null, "", location.pathname); // removes the token from the URL; it is now in a cookie
runFeed();
