// What the statistics page shows: read from the URL, with the controls that change it.

import { field, h, select, submitted } from "./dom.js";
import { label, local, millis, utcOffset } from "./format.js";

/** @import {Counting} from "./api.js" */
/** @typedef {ReturnType<typeof read>} View */

const RANGES = Object.entries({
  "1m": "Last minute",
  "5m": "Last 5 minutes",
  "15m": "Last 15 minutes",
  "1h": "Last hour",
  "6h": "Last 6 hours",
  "1d": "Last day",
  "7d": "Last 7 days",
  "30d": "Last 30 days",
  "365d": "Last year",
});
const FEWEST_BUCKETS = 48;
const MOST_BUCKETS = 200;

/** @param {Counting} sink */
export const path = (sink) => `${sink.route}/${sink.sink}`;

/** Whatever the URL leaves out, or gets wrong, takes its default. @param {URLSearchParams} params @param {Counting[]} sinks */
export function read(params, sinks) {
  const sink = sinks.find((sink) => path(sink) === params.get("sink")) ?? sinks[0];
  const [from, to] = ["from", "to"].map((name) => Date.parse(params.get(name) ?? ""));
  const spans = RANGES.map(([span]) => span);
  const usual = spans.find((span) => millis(span) >= FEWEST_BUCKETS * millis(sink.sizes[0])) ?? "365d";
  const range = from < to ? "custom" : spans.find((span) => span === params.get("range")) ?? usual;
  const length = range === "custom" ? to - from : millis(range);
  const chosenSize = sink.sizes.find((size) => size === params.get("size")) ?? "";
  const size = chosenSize ||
    (sink.sizes.find((size) => length <= MOST_BUCKETS * millis(size)) ?? sink.sizes[sink.sizes.length - 1]);
  const step = millis(size);
  // Days begin in the sink's time zone. The view places each at its date in UTC, so that all are equally long.
  const offset = (/** @type {number} */ time) => (step % millis("1d") ? 0 : utcOffset(time, sink.timezone));
  const end = range === "custom" ? to : Date.now() + 1;
  const upper = Math.ceil((end + offset(end)) / step) * step;
  const lower = Math.floor((range === "custom" ? from + offset(from) : upper - length) / step) * step;
  const measure = sink.sums.find((name) => name === params.get("sum")) ?? "";
  const by = params.has("by")
    ? sink.dimensions.filter((name) => params.getAll("by").includes(name))
    : sink.dimensions.slice(0, 1);
  const filters = sink.dimensions.map((dimension) => ({ dimension, values: params.getAll(`where.${dimension}`) }));
  return { sink, range, chosenSize, size, step, lower, upper, offset, measure, by, filters };
}

/** @param {URLSearchParams} params @param {string} dimension @param {string} json */
export function addFilter(params, dimension, json) {
  if (!params.has(`where.${dimension}`, json)) params.append(`where.${dimension}`, json);
}

/** @param {View} view @param {Counting[]} sinks @param {URLSearchParams} params @param {() => void} changed */
export function controls(view, sinks, params, changed) {
  const set = (/** @type {string} */ name) => (/** @type {string} */ value) => {
    if (value) params.set(name, value);
    else params.delete(name);
    changed();
  };
  /** @param {string} range */
  function setRange(range) {
    for (const [name, time] of Object.entries({ from: view.lower, to: view.upper })) {
      if (range === "custom") params.set(name, new Date(time - view.offset(time)).toISOString());
      else params.delete(name);
    }
    set("range")(range === "custom" ? "" : range);
  }
  /** @param {string} text @param {string} name */
  function bound(text, name) {
    const value = local(Date.parse(params.get(name) ?? ""));
    const onchange = (/** @type {Event} */ { target }) => {
      const time = new Date(/** @type {HTMLInputElement} */ (target).value);
      const [from, to] = ["from", "to"].map((end) => (end === name ? +time : Date.parse(params.get(end) ?? "")));
      if (from < to) set(name)(time.toISOString());
    };
    return h(
      "div",
      { "data-key": name },
      field(text, h("input", { name, type: "datetime-local", step: 1, value, onchange })),
    );
  }
  const sizes = [
    ["", view.chosenSize ? "Automatic" : `Automatic (${view.size})`],
    ...view.sink.sizes.map((size) => [size]),
  ];
  const measures = [["", "Count"], ...view.sink.sums.map((name) => [name])];
  return h(
    "section",
    { class: "card controls", "aria-label": "What to show" },
    sinks.length > 1 && field("Sink", select("sink", sinks.map((sink) => [path(sink)]), path(view.sink), set("sink"))),
    measures.length > 1 && field("Show", select("sum", measures, view.measure, set("sum"))),
    field("Range", select("range", [...RANGES, ["custom", "Between…"]], view.range, setRange)),
    view.range === "custom" && [bound("From", "from"), bound("To", "to")],
    field("Bucket", select("size", sizes, view.chosenSize, set("size"))),
    view.sink.dimensions.length > 0 && [grouping(view, params, changed), ...filtering(view, params, changed)],
  );
}

/** @param {View} view @param {URLSearchParams} params @param {() => void} changed */
function grouping({ sink, by }, params, changed) {
  const toggles = sink.dimensions.map((name) => {
    const onclick = () => {
      params.delete("by");
      const next = sink.dimensions.filter((other) => by.includes(other) !== (other === name));
      for (const kept of next.length ? next : [""]) params.append("by", kept);
      changed();
    };
    return h("button", { "aria-pressed": String(by.includes(name)), name, onclick }, name);
  });
  return h("fieldset", { class: "field" }, h("legend", {}, "Group by"), h("div", { class: "actions" }, toggles));
}

/** @param {View} view @param {URLSearchParams} params @param {() => void} changed */
function filtering({ sink, filters }, params, changed) {
  const onsubmit = submitted(({ dimension, value }, form) => {
    const isJson = /^(true|false|null|-?(0|[1-9]\d*)(\.\d+)?|"[^"\\]*")$/.test(value);
    addFilter(params, dimension, isJson ? value : JSON.stringify(value));
    form.reset();
    changed();
  });
  const form = h(
    "form",
    { class: "filter", onsubmit },
    field("Filter", select("dimension", sink.dimensions.map((name) => [name]), "")),
    h("input", { name: "value", required: true, placeholder: "value", "aria-label": "The value to filter by" }),
    h("button", {}, "Add"),
  );
  const chips = filters.flatMap(({ dimension, values }) =>
    values.map((json) => {
      const onclick = () => {
        params.delete(`where.${dimension}`, json);
        changed();
      };
      return h(
        "button",
        { title: "Remove this filter", onclick },
        `${dimension} = ${json === "null" ? label(json) : json} ✕`,
      );
    })
  );
  return [form, chips.length > 0 && h("div", { class: "actions chips" }, chips)];
}
