// The parts of the API's responses that the page uses. edgefsl/server/schemas.py defines them. This file is never loaded.

/**
 * @typedef {[x: number, y: number, width: number, height: number]} Box In frame pixels.
 * @typedef {{ width: number, height: number }} Size
 * @typedef {string | null} ClassName null is the background, or in a label an unknown class.
 *
 * @typedef {{ box: Box, label: ClassName, nearest: ClassName }} Detection
 * @typedef {{ current: number, total: number }} Count
 * @typedef {Count & { classes: (Count & { label: ClassName })[] }} Counts
 * @typedef {{ zone: string | null, box: Box | null, label: ClassName, nearest: ClassName, score: number | null,
 *   counts: Counts | null }} Zone
 * @typedef {{ name: string, state: string, message: string | null, width: number | null, height: number | null,
 *   fps: number, still: boolean, latency_ms: number, zones_fixed: boolean, zones: Zone[] }} Camera
 * @typedef {{ sink: string, dropped: number, problem: string | null }} Sink
 * @typedef {{ device: string, threshold: number, detect: boolean, stalled: boolean, gallery_revision: number,
 *   gallery_id: string | null, follow: { source: string, problem: string | null } | null, review_revision: number,
 *   cameras: [Camera, ...Camera[]], sinks: Sink[] }} Status
 * @typedef {{ event: string, sequence: number, time: string, camera: string, zone: string | null, label: ClassName,
 *   track: number, state: string, stalled: boolean, sink: string, count: number }} LiveEvent
 *   The fields after `time` depend on `event`.
 * @typedef {Size & { serial: number, index: number, objects: (Detection & { track: number })[] }} Frame
 * @typedef {{ instance: string, clock: number, status: Status, stored_revision: number, warning_revision: number | null,
 *   edit_revision: number, events: LiveEvent[], frame: Frame | null, recording_box: Box | null }} Feed
 *
 * @typedef {{ name: ClassName, shots: number[], version: string }} GalleryClass
 * @typedef {{ classes: (GalleryClass & { name: string })[], background: number[], background_version: string }} Gallery
 * @typedef {{ shot: number, reason: string }} ShotWarning
 * @typedef {{ name: string, few_views: boolean, confused_with: Record<string, number>, doubts: ShotWarning[] }} ClassWarning
 * @typedef {{ name: ClassName, added: number, verdict: string, advice: string, looks_like: string | null,
 *   doubts: ShotWarning[] }} Report
 * @typedef {{ reports: Report[], files: { index: number, added: boolean, warning: string | null }[] }} BatchReport
 * @typedef {Size & { id: number, objects: Detection[] }} Still
 * @typedef {{ id: number, kind: string, time: string, camera: string, zone: string | null, candidates: string[],
 *   track: number | null, views: number }} ReviewItem
 * @typedef {{ key: string, summary: string }} Edit A change that can be undone.
 */

export {};
