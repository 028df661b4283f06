// Adding, moving and removing zones.

/** @import { Box, Zone } from "./types.js" */
import { createNameInput, showDialog } from "./dialogs.js";
import { getElement } from "./dom.js";
import { dragTargets } from "./selection.js";
import { applyEdit } from "./undo.js";
import { resumeVideo, setViewerMode, viewer } from "./viewer.js";

/** @type {(cameraName: string, zone: Zone) => Promise<void>} */
export async function deleteZone(cameraName, { zone: name, box }) {
  const dialog = { title: `Remove the zone “${name}”?`, detail: "Its shots stay.", confirmText: "Remove", isDestructive: true };
  if (await showDialog(dialog)) await applyEdit("DELETE", "zones", { query: { name, camera: cameraName, box: box?.join() } });
}

/** @param {Box} box */
async function saveZone(box) {
  const { name: camera, zones = [] } = viewer.camera ?? {};
  const names = zones.flatMap(({ zone }) => zone ?? []);
  let zoneNumber = 1;
  while (names.includes(`zone-${zoneNumber}`)) zoneNumber += 1;
  const input = createNameInput(`zone-${zoneNumber}`);
  const detail = `It gets a result of its own.${names.length ? ` To move a zone here, use its name: ${names.join(", ")}.` : ""}`;
  const isConfirmed = await showDialog({ title: "Name this zone", detail, content: [input], confirmText: "Set zone" });
  const name = input.value.trim();
  resumeVideo();
  if (isConfirmed) await applyEdit("PUT", "zones", { json: { name, box, camera, move: names.includes(name) } });
}

const isEditable = () => !viewer.camera?.zones_fixed && !document.body.classList.contains("read-only");
dragTargets.live = dragTargets.zone = { getFrameSize: () => (isEditable() ? viewer.frame : null), onSelect: saveZone };
getElement("add-zone").onclick = () => (viewer.mode === "zone" ? resumeVideo() : setViewerMode("zone", "Drag across the video"));
