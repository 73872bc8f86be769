// The first page: totals, what is wrong, scans in progress, and the pipeline.

import { call } from "./api.js";
import { bar, empty, failure, h, patch, prose, svg } from "./dom.js";
import { bytes, compact, counted, duration, moment, sum, whole } from "./format.js";
import { pipeline } from "./pipeline.js";

/** @import {Activity, Problem, Route, Scan, Status} from "./api.js" */

const REMEMBERED = 60;
/** The recent values of each tile. @type {Map<string, number[]>} */
const trends = new Map();

/** @type {import("./main.js").Page} */
export function overview({ root, refresh }) {
  /** @type {unknown} */
  let refused;
  /** @param {Route} route */
  async function toggle(route) {
    refused = await call(route.paused ? "Resume" : "Pause", { route: route.name }).catch((error) => error);
    refresh();
  }
  return (status) => {
    if (!status.sources.length) {
      return patch(root, empty("No config yet", prose("Store one with `opgate apply -c opgate.yaml`.")));
    }
    const parts = named(status);
    const scans = status.sources.flatMap((source) => source.tailer.scans);
    patch(
      root,
      failure(refused),
      tiles(status, parts.map((part) => part.activity)),
      status.warnings.map((warning) => notice("warn", "Warning", "at", warning)),
      parts.flatMap(notices),
      scans.length > 0 &&
        h("section", { class: "card", "data-key": "scans" }, h("h2", {}, "Backfills"), scans.map(progress)),
      status.sources.map((source) =>
        pipeline(source, status.routes.filter((route) => route.source === source.name), toggle)
      ),
      h("p", { class: "quiet" }, `Config revision ${status.revision} · `, replicas(status)),
    );
  };
}

/** Every stage of every source and route. @param {Status} status */
function named({ sources, routes, removed }) {
  return [
    ...sources.flatMap(({ name, tailer, router }) => [
      { name: `Source ${name}`, activity: tailer },
      { name: `Router of ${name}`, activity: router },
    ]),
    ...routes.flatMap(({ name, steps, sinks }) => [
      ...steps ? [{ name: `Steps of ${name}`, activity: steps }] : [],
      ...sinks.map((sink) => ({ name: `Sink ${name}/${sink.name}`, activity: sink.publisher })),
    ]),
    ...removed.map(({ queue, activity }) => ({ name: `Removed queue ${queue}`, activity })),
  ];
}

/** @param {Status} status @param {Activity[]} all */
function tiles({ sources, routes }, all) {
  const rate = (/** @type {number} */ value) => `${compact(value)}/s`;
  return h(
    "dl",
    { class: "tiles" },
    tile("Changes read", sum(sources.map((source) => source.tailer.rate)), rate),
    tile("Delivered", sum(routes.flatMap((route) => route.sinks.map((sink) => sink.publisher.rate))), rate),
    tile("Longest lag", Math.max(...all.map((part) => part.lag_ms)), duration),
    tile("Queued", sum(all.map((part) => part.queue_bytes)), bytes),
  );
}

/** @param {string} name @param {number} value @param {(value: number) => string} show */
function tile(name, value, show) {
  const trend = [...trends.get(name) ?? [value], value].slice(-REMEMBERED);
  trends.set(name, trend);
  const top = Math.max(...trend) || 1;
  const line = trend.map((past, at) => `${at},${(29 - 26 * past / top).toFixed(1)}`).join(" ");
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${trend.length - 1} 30`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { points: `0,30 ${line} ${trend.length - 1},30` }),
    svg("polyline", { points: line }),
  );
  return h("div", { class: "card" }, h("dt", {}, name), h("dd", {}, show(value), picture));
}

/** @param {{name: string, activity: Activity}} part */
function notices({ name, activity: { problem, gaps } }) {
  return [
    ...problem ? [notice("bad", name, "since", problem)] : [],
    ...gaps.map((gap) => notice("warn", `${name} missed changes`, "at", gap)),
  ];
}

/** @param {string} level @param {string} title @param {string} when @param {Problem} problem */
function notice(level, title, when, { time, cause, fix }) {
  return h(
    "div",
    { class: `notice ${level}`, "data-key": "notice" },
    h("strong", {}, title),
    time > 0 && h("span", { class: "quiet" }, ` ${when} ${moment(time)}`),
    h("p", {}, prose(cause)),
    fix && h("p", {}, h("strong", {}, "Fix: "), prose(fix)),
  );
}

/** @param {Scan} scan */
function progress({ namespace, sinks, done, total, rate, seconds_left: left }) {
  const figures = `${whole(done)} of ${counted(Math.max(done, total), "document")} · ${compact(rate)}/s`;
  return h(
    "div",
    { class: "scan" },
    h("span", {}, h("strong", {}, namespace), ` to ${sinks.join(", ")}`),
    h("span", { class: "quiet" }, figures, left !== null && ` · ${duration(Math.max(left, 1) * 1000)} left`),
    bar(`Backfill of ${namespace}`, done, total),
  );
}

/** @param {Status} status */
function replicas(status) {
  const stages = [...Map.groupBy(status.replicas, (replica) => replica.stage)];
  return stages.map(([stage, all]) => `${stage} ×${all.length}`).join(", ") || "no stage is running";
}
