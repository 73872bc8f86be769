// The first page: totals, what is wrong, scans in progress, and the pipeline.

import { act } from "./api.js";
import { bar, empty, failure, field, h, patch, prose, submitted, svg } from "./dom.js";
import { bytes, compact, counted, duration, sum, whole } from "./format.js";
import { notice, notices, parts } from "./notices.js";
import { pipeline } from "./pipeline.js";

/** @import {Activity, Route, Scan, Source, Status} from "./api.js" */

/** The most routes, warnings and backfills. */
const SHOWN = 25;
const REMEMBERED = 60;
/** The recent values of each tile. @type {Map<string, number[]>} */
const trends = new Map();

/** @type {import("./main.js").Page} */
export function overview({ root, params, save, refresh }) {
  /** @type {unknown} */
  let outcome;
  /** @param {unknown} result */
  function acted(result) {
    outcome = result;
    refresh();
  }
  const toggle = (/** @type {Route} */ { name, paused }) =>
    act(paused ? "Resume" : "Pause", { route: name }).then(acted, acted);

  /** @param {Status} status */
  function draw(status) {
    if (!status.sources.length) {
      return patch(root, empty("No config yet", prose("Store one with `opgate apply -c opgate.yaml`.")));
    }
    const removed = status.removed.map(({ queue, activity }) => ({ name: `Removed queue ${queue}`, activity }));
    const all = [...parts(status.sources, status.routes), ...removed];
    const scans = status.sources.flatMap((source) => source.tailer.scans).slice(0, SHOWN);
    const wanted = params.get("find") ?? "";
    const found = status.routes.filter((route) => route.name.includes(wanted));
    if (found.length > SHOWN) found.sort((a, b) => urgency(b) - urgency(a));
    const onsubmit = submitted(({ find }) => {
      params.set("find", find.trim());
      save();
      draw(status);
    });
    const tree = (/** @type {Source} */ source) => {
      const isOwn = (/** @type {Route} */ route) => route.source === source.name;
      const shown = found.slice(0, SHOWN).filter(isOwn);
      return pipeline(source, shown, status.routes.filter(isOwn).length, status.read_only ? null : toggle);
    };
    patch(
      root,
      failure(outcome),
      tiles(status, all.map((part) => part.activity)),
      status.warnings.slice(0, SHOWN).map((warning) => notice("warn", "Warning", "at", warning)),
      notices(all, status.read_only ? null : acted),
      scans.length > 0 &&
        h("section", { class: "card", "data-key": "scans" }, h("h2", {}, "Backfills"), scans.map(progress)),
      (status.routes.length > SHOWN || wanted) && h(
        "form",
        { class: "card controls", onsubmit },
        h("div", { class: "wide" }, field("Routes that contain", h("input", { name: "find", value: wanted }))),
        h("button", {}, "Find"),
        h("p", { class: "quiet check" }, `${Math.min(found.length, SHOWN)} of ${counted(found.length, "route")} shown`),
      ),
      status.sources.map(tree),
      h(
        "p",
        { class: "quiet" },
        h(
          status.read_only ? "span" : "a",
          { href: !status.read_only && "#/config" },
          `Config revision ${status.revision}`,
        ),
        " · ",
        replicas(status),
      ),
    );
  }
  return draw;
}

/** Decides which routes are shown when there are too many. @param {Route} route */
const urgency = ({ healthy, paused, dead_letters }) =>
  4 * Number(!healthy) + 2 * Number(paused) + Number(dead_letters > 0);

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
