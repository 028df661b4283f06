// The event list, newest first.

/** @import { LiveEvent } from "./types.js" */
import { createElement, formatTime, getElement, pluralize } from "./dom.js";
import { formatLabel } from "./names.js";

const MAX_EVENT_COUNT = 50;

/** By event type: the text before, in and after the emphasis. @type {Record<string, (event: LiveEvent) => string[]>} */
const EVENT_FORMATTERS = {
  label: ({ camera, zone, label }) => [`${zone ?? camera} → `, formatLabel(label)],
  object: ({ camera, zone, label, track, state }) => [`${zone ?? camera}: `, formatLabel(label), ` #${track} ${state}`],
  camera: ({ camera, state }) => [`${camera} `, state],
  health: ({ stalled }) => ["recognition ", stalled ? "stalled" : "resumed"],
  dropped: ({ sink, count }) => [`${sink} dropped `, pluralize(count, "event")],
};

const list = getElement("events");

export const clearEvents = () => list.replaceChildren();

/** @param {LiveEvent} event */
export function renderEvent(event) {
  const [prefix, emphasis, suffix] = EVENT_FORMATTERS[event.event]?.(event) ?? [];
  if (!prefix) return;
  const time = createElement("time", "muted numeric", formatTime(event.time));
  const row = createElement("li", "", time, createElement("span", "", prefix, createElement("strong", "", emphasis), suffix));
  const { scrollTop } = list;
  list.prepend(row);
  if (scrollTop) list.scrollTop = scrollTop + row.offsetHeight; // keeps the rows that are being read in place
  if (!scrollTop) while (list.children.length > MAX_EVENT_COUNT) list.lastChild?.remove();
  else list.children[10 * MAX_EVENT_COUNT]?.remove();
}
