// Makes one gesture one action. The second tap of a double tap, or a repeated key, would otherwise activate whatever the
// first has put under the finger or given the focus: a dialog's button, or the next item of a list.

const DOUBLE_TAP_MS = 600;
const DOUBLE_TAP_RADIUS = 40; // CSS pixels
const ACTIVATION_KEYS = ["Enter", " "];

let lastPress = { time: -Infinity, x: 0, y: 0 };
let lastKeyTime = -Infinity;
let isRepeatedPress = false;

/** @param {Event} event */
function cancelEvent(event) {
  event.preventDefault();
  event.stopPropagation();
}

/** @param {MouseEvent} event */
function cancelRepeatedPress(event) {
  const isFromPointer = event.detail > 0;
  const isTextField = event.target instanceof HTMLInputElement && event.target.type !== "checkbox";
  if (isRepeatedPress && isFromPointer && !isTextField) cancelEvent(event);
}

addEventListener("pointerdown", ({ timeStamp: time, clientX: x, clientY: y }) => {
  const isNear = Math.hypot(x - lastPress.x, y - lastPress.y) < DOUBLE_TAP_RADIUS;
  isRepeatedPress = isNear && time - lastPress.time < DOUBLE_TAP_MS;
  lastPress = { time, x, y };
  lastKeyTime = -Infinity;
}, true);
addEventListener("pointercancel", () => (lastPress.time = -Infinity), true); // a scroll is not a tap
addEventListener("mousedown", cancelRepeatedPress, true); // it would take the focus from a dialog's field
addEventListener("click", cancelRepeatedPress, true);
addEventListener("input", (event) => {
  if (event instanceof InputEvent) lastPress.time = lastKeyTime = -Infinity; // typing ends a gesture; a checkbox does not
}, true);
addEventListener("keydown", (event) => {
  const isTyping = event.key === " " && event.target instanceof HTMLInputElement;
  const isActivation = ACTIVATION_KEYS.includes(event.key) && !isTyping;
  const isOnControl = event.target instanceof Element && event.target.matches("button, input, summary");
  if (isActivation && isOnControl && (event.repeat || event.timeStamp - lastKeyTime < DOUBLE_TAP_MS)) cancelEvent(event);
  lastKeyTime = isActivation ? event.timeStamp : -Infinity;
  lastPress.time = -Infinity;
}, true);
