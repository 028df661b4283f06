// Each zone's label and score, or its object counts.

/** @import { View } from "./dom.js" */
/** @import { Camera, Counts, Zone } from "./types.js" */
import { createCloseButton, createElement, getElement, renderList, setText } from "./dom.js";
import { formatClassName, formatLabel } from "./names.js";
import { setLabelColor } from "./viewer.js";
import { deleteZone } from "./zones.js";

/** @typedef {{ zone: Zone, threshold: number }} Readout */

/** Without `isCurrent`, the results are out of date, and are hidden. @type {(camera: Camera, threshold: number, isCurrent: boolean) => void} */
export function renderReadouts(camera, threshold, isCurrent) {
  const readouts = camera.zones.map((zone) => ({ threshold, zone: isCurrent ? zone : { ...zone, label: null, nearest: null, score: null, counts: null } }));
  renderList(getElement("readouts"), readouts, ({ zone }) => JSON.stringify([camera.name, zone.zone]), ({ zone }) => createReadoutView(camera, zone));
}

/** @type {(parent: HTMLElement, counts: Counts | null) => void} */
function renderCounts(parent, counts) {
  const seenClasses = counts?.classes.filter(({ current, total }) => current || total) ?? [];
  renderList(parent, seenClasses, ({ label }) => label, ({ label }) => {
    const numbers = createElement("span", "muted numeric");
    const element = createElement("li", "", createElement("strong", "", formatLabel(label)), " ", numbers);
    setLabelColor(element, label);
    return { element, update: ({ current, total }) => setText(numbers, `${current} in view, ${total} passed`) };
  });
}

/** @type {(camera: Camera, zone: Zone) => View<Readout>} */
function createReadoutView(camera, zone) {
  const [label, nearest] = [createElement("strong", "label"), createElement("span", "muted")];
  const [score, meter, countList] = [createElement("span", "score muted numeric"), createElement("div", "meter"), createElement("ul", "counts")];
  const deleteButton = zone.box && !camera.zones_fixed && createCloseButton(`Remove zone ${zone.zone}`, () => deleteZone(camera.name, zone));
  if (deleteButton) deleteButton.classList.add("editing");
  const title = createElement("span", "zone muted", zone.zone ?? "whole frame");
  const element = createElement("div", "readout", title, createElement("p", "prediction", label, " ", nearest), score, deleteButton, meter, countList);
  return {
    element,
    update({ zone: newZone, threshold }) {
      zone = newZone;
      const { counts } = zone;
      const decimals = threshold > 0.99 ? 1 + Math.ceil(-Math.log10(1 - threshold) - 1e-3) : 2; // two digits of the tolerance
      const comparison = zone.nearest && zone.score !== null && `${zone.score.toFixed(decimals)} ${zone.score >= threshold ? "≥" : "<"} ${threshold.toFixed(decimals)}`;
      setText(label, counts ? `${counts.current} in view` : zone.score === null ? "–" : formatLabel(zone.label));
      setText(nearest, zone.nearest && zone.nearest !== zone.label ? `nearest: ${formatClassName(zone.nearest)}` : "");
      setText(score, counts ? `${counts.total} passed` : comparison || "");
      score.title = counts ? "Objects that have left since the start" : "The nearest class's score, against the threshold";
      element.classList.toggle("labeled", counts ? counts.current > 0 : zone.label !== null);
      meter.classList.toggle("above-threshold", (zone.score ?? 0) >= threshold);
      meter.style.setProperty("--score", `${100 * (zone.score ?? 0)}%`);
      meter.style.setProperty("--threshold", `${100 * threshold}%`);
      renderCounts(countList, counts);
    },
  };
}
