// The HTTP client. A failed request throws an ApiError; main.js displays those that are not caught.

/** @import { ClassName, Edit } from "./types.js" */
import { capitalizeText, getElement, sleep } from "./dom.js";

const IDLE_TIMEOUT_MS = 10_000;
const RETRY_DELAY_MS = 1000;
const RETRY_PERIOD_MS = 180_000;
const NO_REPLY = "The device did not reply.";
const UNKNOWN_OUTCOME = "The change may or may not have been made: check Classes before you repeat it.";

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */
/** @typedef {{ query?: Query, json?: object, body?: Blob }} Content */

/** The server process that the page shows, and a lower bound on how far its clock is ahead of `performance.now()`. */
export const device = { instance: "", clockOffsetMs: 0 };
/** The paths of the lists that could not be loaded. @type {Set<string>} */
export const failedPaths = new Set();
/** @type {Set<string>} */
const unconfirmedKeys = new Set();

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the device did not reply.
   */
  constructor(message, status) {
    super(capitalizeText(message));
    this.status = status;
  }
}

/** Returns `error` if it is an ApiError, and otherwise throws it. @param {unknown} error */
export function requireApiError(error) {
  if (error instanceof ApiError) return error;
  throw error;
}

/** @type {(path: string, query?: Query) => string} */
export function buildUrl(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) => (value == null ? [] : [[key, String(value)]]));
  return `api/${path}?${new URLSearchParams(pairs)}`;
}

/** Returns the fields that name the class `name` in a request. @param {ClassName} name */
export const buildTarget = (name) => (name === null ? { background: true } : { name });

/**
 * Sends one request, which fails after `timeoutMs` without progress. Unlike fetch, XMLHttpRequest reports an upload's.
 * @param {string} method
 * @param {string} path
 * @param {Content & { headers?: Record<string, string>, timeoutMs?: number }} options
 * @returns {Promise<{ body: Blob, summary: string | null }>}
 */
export async function sendRequest(method, path, { query, json, body, headers = {}, timeoutMs = IDLE_TIMEOUT_MS } = {}) {
  const request = new XMLHttpRequest();
  let timer = 0;
  const restartTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => request.abort(), timeoutMs);
  };
  request.open(method, buildUrl(path, query));
  request.responseType = "blob";
  for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.onprogress = request.upload.onprogress = restartTimer;
    restartTimer();
    request.send(json ? new Blob([JSON.stringify(json)], { type: "application/json" }) : body);
  });
  clearTimeout(timer);
  const { status, response } = request;
  if (status >= 200 && status < 300) return { body: response ?? new Blob(), summary: request.getResponseHeader("Edit-Summary") };
  const detail = (await parseJson(response))?.detail;
  const isFromProxy = !detail && (status >= 500 || status === 408 || status === 429);
  if (!status || isFromProxy) throw new ApiError(NO_REPLY, 0);
  const isInProgress = status === 409 && request.getResponseHeader("Retry-After");
  throw new ApiError(detail ?? `the request was refused with status ${status}.`, isInProgress ? 202 : status);
}

/** @type {(body: Blob | null) => Promise<any>} */
const parseJson = async (body) => new Response(body).json().catch(() => null);

/**
 * Repeats a request until the device replies. Its idempotency key makes the device apply it once.
 * @template [Result=null]
 * @param {string} method
 * @param {string} path
 * @param {Content} [content]
 * @returns {Promise<{ result: Result, body: Blob, edit: Edit | null }>}
 */
export async function sendReliably(method, path, content) {
  const key = crypto.getRandomValues(new BigUint64Array(2)).join("-"); // randomUUID needs HTTPS
  const headers = { "Idempotency-Key": key, "Server-Instance": device.instance };
  let [deadline, timeoutMs, mayBeApplied] = [performance.now() + RETRY_PERIOD_MS, IDLE_TIMEOUT_MS, false];
  try {
    while (true) {
      const startTime = performance.now();
      try {
        const { body, summary } = await sendRequest(method, path, { ...content, headers, timeoutMs });
        return { result: await parseJson(body), body, edit: summary ? { key, summary: decodeURIComponent(summary) } : null };
      } catch (error) {
        const { status } = requireApiError(error);
        if (status === 412 && mayBeApplied) throw new ApiError(`The device restarted before it replied. ${UNKNOWN_OUTCOME}`, 0);
        if (status === 202) deadline = performance.now() + RETRY_PERIOD_MS;
        else if (status) throw error;
        else if (performance.now() > deadline) throw new ApiError(`${NO_REPLY} ${UNKNOWN_OUTCOME}`, 0);
        if (performance.now() - startTime >= timeoutMs) timeoutMs *= 1.5; // a slow link may still have been sending
        mayBeApplied = true;
        setUnconfirmed(key, status === 0);
        await sleep(RETRY_DELAY_MS);
      }
    }
  } finally {
    setUnconfirmed(key, false);
  }
}

/** @type {(key: string, isUnconfirmed: boolean) => void} */
function setUnconfirmed(key, isUnconfirmed) {
  if (isUnconfirmed) unconfirmedKeys.add(key);
  else unconfirmedKeys.delete(key);
  getElement("unconfirmed").hidden = !unconfirmedKeys.size;
}

/**
 * Returns a function to call with each revision of the list at `path`, repeatedly. It loads a revision that has not been
 * rendered, so a failed load is retried.
 * @template Result
 * @param {string} path
 * @param {(result: Result) => void} render
 * @param {Query} [query]
 */
export function watchList(path, render, query) {
  let [renderedKey, nextLoadTime] = ["", 0];
  return async (/** @type {unknown} */ revision) => {
    const { instance } = device;
    const key = `${instance} ${revision}`;
    if (key === renderedKey || performance.now() < nextLoadTime) return;
    nextLoadTime = Infinity;
    const result = await sendRequest("GET", path, { query }).then(({ body }) => parseJson(body), () => null);
    nextLoadTime = result ? 0 : performance.now() + RETRY_DELAY_MS;
    if (!result) return void failedPaths.add(path);
    failedPaths.delete(path);
    if (instance !== device.instance) return;
    renderedKey = key;
    render(result);
  };
}
