// Calls to control. The types are those of proto/opgate/v1.

/**
 * @typedef {{cause: string, fix: string, time: number}} Problem
 * @typedef {{job: string, sinks: string[], namespace: string, done: number, total: number, rate: number,
 *   seconds_left: number | null}} Scan
 * @typedef {{state: string, owner: string, lag_ms: number, rate: number, queue_bytes: number,
 *   queue_limit_bytes: number, problem: Problem | null, gaps: Problem[], scans: Scan[],
 *   oplog_seconds_left: number | null, waiting_documents: number | null,
 *   held_sweep: HeldSweep | null}} Activity
 * @typedef {{id: string, count: number, total: number, unproven: number, sample: string[], time: number}} HeldSweep
 * @typedef {{name: string, tailer: Activity, router: Activity}} Source
 * @typedef {{name: string, source: string, paused: boolean, healthy: boolean, steps: Activity | null,
 *   dead_letters: number, sinks: {name: string, kind: string, publisher: Activity}[]}} Route
 * @typedef {{revision: number, healthy: boolean, sources: Source[], routes: Route[],
 *   replicas: {stage: string, name: string}[], removed: {queue: string, activity: Activity}[],
 *   warnings: Problem[], read_only: boolean}} Status
 * @typedef {{id: string, route: string, sink: string, stage: string, cause: string, fix: string, time: string,
 *   op: string, namespace: string, key: string, event: string, response: string}} Letter
 * @typedef {{cause: string, count: number}} Cause
 * @typedef {{total: number, causes: Cause[], until: string}} Counts
 * @typedef {{count: number, warnings: string[]}} Settled
 * @typedef {{time: string, sink: string, event_id: string, op: string, namespace: string, key: string, failed: boolean,
 *   status: number, duration_ms: number, attempt: number, cause: string, response: string}} Delivery
 * @typedef {{method: string, url: string, index: string, id: string, body: string, removed: boolean,
 *   topic: string, key: string, subject: string, failure: string}} Output
 * @typedef {{route: string, verdict: string, condition: string, detail: string, notes: string[],
 *   sinks: {sink: string, state: string, detail: string, would_send: Output[]}[]}} RouteVerdict
 * @typedef {{source: string, op: string, time: string, event_id: string, event: string, routes: RouteVerdict[]}} Change
 * @typedef {{config: string, files: Record<string, string>}} Config
 * @typedef {{revision: number, time: string, origin: string, in_force: boolean, diff: string}} Revision
 * @typedef {{revision: number, changes: {action: string, kind: string, name: string}[], effects: string[],
 *   pending: string[], warnings: string[]}} Applied
 * @typedef {{route: string, sink: string, count: string, dimensions: string[], sizes: string[], sums: string[],
 *   timezone: string}} Counting
 * @typedef {{slice: number, group: string[], count: number, sums: string[]}} Row
 * @typedef {{Status: Status, Pause: object, Resume: object, ListStatistics: {sinks: Counting[]},
 *   Statistics: {rows: Row[], sums: string[]}, ShowDeadLetter: Letter,
 *   ReplayDeadLetters: Settled, DiscardDeadLetters: Settled,
 *   CountDeadLetters: Counts, Deliveries: {deliveries: Delivery[], warnings: string[]}, ShowConfig: Config,
 *   Rollback: Applied, Sweep: object}} Replies
 * @typedef {{ListDeadLetters: Letter, Tail: {event: string, warnings: string[]}, ConfigHistory: Revision,
 *   Explain: {progress: number | null, note: string, change: Change | null}}} Streams
 */

const TOKEN = "opgate-token";
const TIMEOUT_MS = 20_000;

/** Control wants a token, or another one. */
export class Unauthorized extends Error {}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** It is forgotten when the tab closes. @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

/** @param {string} method @param {object} request @param {AbortSignal} [signal] */
async function post(method, request, signal) {
  const headers = new Headers({ "content-type": "application/json" });
  if (hasToken()) headers.set("authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  const reply = await fetch(`api/${method}`, { method: "POST", headers, body: JSON.stringify(request), signal })
    .catch(() => Promise.reject(new Error("Opgate does not answer. Check that it is running.")));
  if (reply.status === 401) throw new Unauthorized("Opgate refused the token.");
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => ({}));
  throw new Error(refusal.error ?? `Opgate answered with status ${reply.status}.`);
}

/** @template {keyof Replies} M @param {M} method @returns {Promise<Replies[M]>} */
export async function call(method, request = {}) {
  return (await post(method, request, AbortSignal.timeout(TIMEOUT_MS))).json();
}

/**
 * As `call`, with no time limit.
 * @template {keyof Replies} M @param {M} method @param {object} request @param {AbortSignal} [signal]
 * @returns {Promise<Replies[M]>}
 */
export async function act(method, request, signal) {
  return (await post(method, request, signal)).json();
}

/**
 * @template {keyof Streams} M
 * @param {M} method @param {object} request @param {AbortSignal} signal
 * @returns {AsyncGenerator<Streams[M]>}
 */
export async function* stream(method, request, signal) {
  const reader = (await post(method, request, signal)).body?.pipeThrough(new TextDecoderStream()).getReader();
  const lost = () => Promise.reject(new Error("The connection to Opgate was lost."));
  for (let rest = "", chunk; (chunk = (await reader?.read().catch(lost))?.value) !== undefined;) {
    const lines = chunk.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const message of lines.filter(Boolean).map((line) => JSON.parse(line))) {
      if (message.error) throw new Error(message.error);
      yield message;
    }
  }
}

/**
 * Runs `work` now, and again `pause` milliseconds after each run, while the tab is visible. The pause is at least
 * as long as the run, so that a large deployment is not asked without a break.
 * @param {AbortSignal} signal @param {number} pause @param {() => Promise<void>} work
 * @returns {() => void} Cuts the pause short.
 */
export function poll(signal, pause, work) {
  let wake = () => {};
  (async () => {
    for (let first = true; !signal.aborted; first = false) {
      const { promise, resolve } = Promise.withResolvers();
      wake = () => resolve(null);
      const began = performance.now();
      if (first || !document.hidden) await work();
      setTimeout(resolve, Math.max(pause, performance.now() - began));
      await promise;
    }
  })();
  return () => wake();
}
