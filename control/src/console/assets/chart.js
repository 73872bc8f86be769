// Stacked bars. The pointer or the arrow keys pick a bucket, whose counts the legend then shows.

import { h, patch, svg } from "./dom.js";
import { amount, compact, millis, moment, sum, whole } from "./format.js";

/** @import {Series} from "./statistics.js" */
/** @import {View} from "./view.js" */

const [HEIGHT, LEFT, TOP, BOTTOM] = [300, 40, 10, 24];
const TICKS = "1s 5s 15s 30s 1m 5m 15m 30m 1h 2h 3h 6h 12h 1d 2d 4d 7d 10d 14d 30d 90d 365d".split(" ").map(millis);

export function chart() {
  const caption = h("figcaption");
  const plot = h("div", {
    class: "plot",
    tabindex: 0,
    role: "group",
    "aria-label": "The chart. Arrow keys pick a bucket.",
  });
  const element = h("figure", { class: "card chart" }, caption, plot);
  /** The start of the picked bucket. @type {number | undefined} */
  let picked;

  /** @param {View} view @param {Series[]} series @param {string} title */
  function draw(view, series, title) {
    const { lower, upper, step } = view;
    const [layers, width] = [stack(series), plot.clientWidth];
    /** @param {number | undefined} time */
    function pick(time) {
      picked = time === undefined ? time : Math.floor(Math.min(Math.max(time, lower), upper - 1) / step) * step;
      draw(view, series, title);
    }
    plot.onpointermove = plot.onpointerdown = ({ clientX }) =>
      pick(lower + (upper - lower) * (clientX - plot.getBoundingClientRect().left - LEFT) / (width - LEFT));
    plot.onpointerleave = plot.onblur = () => pick(undefined);
    plot.onkeydown = ({ key }) => {
      if (key === "ArrowLeft" || key === "ArrowRight") pick((picked ?? upper) + (key === "ArrowLeft" ? -step : step));
    };
    const entries = layers.map(({ name, color, counts }) => {
      const count = picked !== undefined && h("strong", {}, amount(counts.get(picked) ?? 0));
      return h("li", {}, h("i", { class: `swatch c${color}` }), h("span", {}, name), count);
    });
    const when = picked === undefined ? `in buckets of ${view.size}` : moment(picked, step);
    patch(
      caption,
      h("h2", {}, title, " ", h("span", { class: "quiet" }, when)),
      h("ul", { "aria-live": picked !== undefined && "polite" }, entries),
    );
    patch(plot, picture(view, layers, width, picked));
  }
  return { element, draw };
}

/** One layer for each colour. @param {Series[]} series */
function stack(series) {
  return [...Map.groupBy(series, (one) => one.color)].sort((a, b) => a[0] - b[0]).map(([color, members]) => {
    /** @type {Map<number, number>} */
    const counts = new Map();
    for (const [slice, count] of members.flatMap((one) => [...one.counts])) {
      counts.set(slice, (counts.get(slice) ?? 0) + count);
    }
    return { color, counts, name: members.length > 1 ? `${whole(members.length)} others` : members[0].name };
  });
}

/** @param {View} view @param {ReturnType<typeof stack>} layers @param {number} width @param {number | undefined} picked */
function picture({ lower, upper, step }, layers, width, picked) {
  const slices = new Set(layers.flatMap((layer) => [...layer.counts.keys()]));
  // A sum can be negative. Those are stacked downwards from zero.
  const [above, below] = [1, -1].map((sign) =>
    [...slices].reduce(
      (most, slice) => Math.max(most, sum(layers.map((layer) => Math.max(0, sign * (layer.counts.get(slice) ?? 0))))),
      0,
    )
  );
  const peak = Math.max(above + below, 1);
  const power = 10 ** Math.max(0, Math.floor(Math.log10(peak / 5)));
  const unit = power * ([1, 2, 5].find((times) => times * power * 5 >= peak) ?? 10);
  const lowest = Math.ceil(below / unit);
  const lines = Math.max(Math.ceil(above / unit) + lowest, 1);
  const x = (/** @type {number} */ time) => LEFT + (width - LEFT) * (time - lower) / (upper - lower);
  const y = (/** @type {number} */ count) =>
    HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * (count + lowest * unit) / (lines * unit);
  const slot = x(lower + step) - LEFT;

  /** @type {Map<number, number>[]} */
  const [risen, fallen] = [new Map(), new Map()];
  const bars = layers.map(({ color, counts }) => {
    const boxes = [...counts].map(([slice, count]) => {
      const reached = count < 0 ? fallen : risen;
      const base = reached.get(slice) ?? 0;
      reached.set(slice, base + count);
      return `M${(x(slice) + slot * 0.1).toFixed(1)} ${y(base).toFixed(1)}h${Math.max(slot * 0.8, 1).toFixed(1)}V${
        y(base + count).toFixed(1)
      }H${(x(slice) + slot * 0.1).toFixed(1)}z`;
    });
    return svg("path", { class: `c${color}`, d: boxes.join("") });
  });
  const grid = Array.from({ length: lines + 1 }, (_, at) => at - lowest).flatMap((line) => [
    svg("line", { x1: LEFT, x2: width, y1: y(line * unit), y2: y(line * unit) }),
    svg("text", { x: LEFT - 8, y: y(line * unit) + 4, "text-anchor": "end" }, compact(line * unit)),
  ]);
  const times = ticks(lower, upper, step, width / 85).filter(({ time }) => x(time) < width - 32);
  return svg(
    "svg",
    { width, height: HEIGHT, "aria-hidden": "true" },
    svg(
      "g",
      {},
      grid,
      times.map(({ time, text }) => svg("text", { x: x(time), y: HEIGHT - 5, "text-anchor": "middle" }, text)),
    ),
    picked !== undefined &&
      svg("rect", { x: x(picked), y: TOP, width: Math.max(slot, 1), height: HEIGHT - BOTTOM - TOP }),
    bars,
  );
}

/** Round times in the range. @param {number} lower @param {number} upper @param {number} step @param {number} most */
function ticks(lower, upper, step, most) {
  const [least, day] = [Math.max(step, (upper - lower) / most), millis("1d")];
  const gap = TICKS.find((gap) => gap >= least) ?? Math.ceil(least / day) * day;
  const zone = step % day ? new Date(lower).getTimezoneOffset() * millis("1m") : 0;
  const first = Math.ceil((lower - zone) / gap) * gap + zone;
  return Array.from({ length: Math.ceil((upper - first) / gap) }, (_, at) => {
    const [date, clock] = moment(first + at * gap, step % day ? Math.min(gap, millis("1h")) : day).split(" ");
    return { time: first + at * gap, text: gap >= day || clock === "00:00" ? date : clock };
  });
}
