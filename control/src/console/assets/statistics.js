// The statistics page: asks for the view's rows every second, and draws them.

import { call, poll } from "./api.js";
import { chart } from "./chart.js";
import { empty, failure, h, patch, prose } from "./dom.js";
import { amount, counted, label, sum } from "./format.js";
import { table } from "./table.js";
import { addFilter, controls, path, read } from "./view.js";

/** @import {Counting, Row} from "./api.js" */
/** @typedef {{group: string[], name: string, total: number, counts: Map<number, number>, color: number}} Series */

/** There are this many colours. The smaller groups share the last. */
const COLORS = 8;

/** @type {import("./main.js").Page} */
export function statistics({ root, signal, params, save }) {
  const [alerts, form, result] = [h("div"), h("div"), h("div", { class: "page" }, empty("Loading…"))];
  const [plot, ranking] = [chart(), h("section", { class: "card flush" })];
  root.append(form, alerts, result);
  /** @type {Counting[]} */
  let sinks = [];
  /** A group keeps its colour while it stays among the largest. @type {Map<string, number>} */
  const colors = new Map();

  function changed() {
    save();
    patch(form, controls(read(params, sinks), sinks, params, changed));
    reload();
  }

  async function load() {
    ({ sinks } = await call("ListStatistics"));
    if (!sinks.length) {
      patch(form);
      const hint = "Add a sink such as `stats: {dimensions: {status: status}}` to a route, and its counts appear here.";
      return result.replaceChildren(empty("Nothing is being counted", prose(hint)));
    }
    const [view, asked] = [read(params, sinks), String(params)];
    patch(form, controls(view, sinks, params, changed));
    const { size, step, offset, measure, by, filters } = view;
    // Half a bucket early, since a change of the clocks can move a day's start by an hour.
    const [lower_time, upper_time] = [view.lower, view.upper].map((time) => time - offset(time) - step / 2);
    const request = { route: path(view.sink), lower_time, upper_time, size, group_by: by, filters };
    const { rows, sums } = await call("Statistics", request);
    if (asked !== String(params)) return;
    if (!rows.length) {
      return result.replaceChildren(
        empty(`No ${view.sink.count} in this range`, "New ones appear here as they are written."),
      );
    }
    const starts = [...new Set(rows.map((row) => row.slice))];
    const places = new Map(starts.map((start) => [start, Math.round((start + offset(start)) / step) * step]));
    const shown = rows.map((row) => ({
      ...row,
      slice: places.get(row.slice) ?? row.slice,
      count: measure ? Number(row.sums[sums.indexOf(measure)] ?? 0) : row.count,
    }));
    const series = gather(shown, measure || view.sink.count, colors);
    const total = sum(series.map((one) => one.total));
    if (!plot.element.isConnected) result.replaceChildren(plot.element, ranking);
    plot.draw(view, series, measure ? `${amount(total)} ${measure}` : counted(total, view.sink.count.slice(0, -1)));
    patch(ranking, table(view, series, params, changed, (dimension, json) => addFilter(params, dimension, json)));
  }

  const reload = poll(signal, 700, async () => {
    const error = await load().catch((error) => error);
    patch(alerts, !root.classList.contains("stale") && failure(error));
    result.classList.toggle("stale", error instanceof Error);
  });
  return () => {};
}

/** One series for each group, the largest first. @param {Row[]} rows @param {string} unit @param {Map<string, number>} colors */
function gather(rows, unit, colors) {
  const groups = [...Map.groupBy(rows, (row) => row.group.join())].map(([key, own]) => ({
    key,
    group: own[0].group,
    name: own[0].group.map(label).join(" · ") || unit,
    total: sum(own.map((row) => row.count)),
    counts: new Map(own.map((row) => [row.slice, row.count])),
  })).sort((a, b) => b.total - a.total);
  const largest = groups.slice(0, COLORS - 1).map((group) => group.key);
  for (const key of colors.keys()) if (!largest.includes(key)) colors.delete(key);
  const free = [...Array(COLORS).keys()].filter((color) => ![...colors.values()].includes(color));
  for (const key of largest) colors.set(key, colors.get(key) ?? free.shift() ?? 0);
  return groups.map((group) => ({ ...group, color: colors.get(group.key) ?? COLORS - 1 }));
}
