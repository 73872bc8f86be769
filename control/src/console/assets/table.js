// The chart's figures, with a row for each group, or for each bucket if there is no grouping.

import { bar, h } from "./dom.js";
import { amount, label, moment, sum, whole } from "./format.js";

/** @import {Series} from "./statistics.js" */

const MAX_ROWS = 200;
const { compare } = new Intl.Collator(undefined, { numeric: true });

/**
 * @param {import("./view.js").View} view @param {Series[]} series @param {URLSearchParams} params
 * @param {() => void} changed @param {(dimension: string, json: string) => void} filter
 */
export function table({ by, step, upper, measure }, series, params, changed, filter) {
  const [total, figure] = [sum(series.map((one) => one.total)), measure ? "Sum" : "Count"];
  const share = (/** @type {number} */ count) =>
    total > 0 && count >= 0 && count <= total && [bar("Share", count, total), `${(100 * count / total).toFixed(1)}%`];
  const names = (/** @type {Series} */ { group, color }) =>
    group.map((json, at) => {
      const onclick = () => {
        filter(by[at], json);
        changed();
      };
      const button = h("button", { class: "link", title: "Show only this", onclick }, label(json));
      return [at === 0 && h("i", { class: `swatch c${color}` }), button];
    });

  const columns = by.length ? [...by, "Last bucket", figure, "Share"] : ["Bucket", figure, "Share"];
  const rows = by.length
    ? series.map((one) => ({
      key: one.group.join(),
      cells: () => [...names(one), amount(one.counts.get(upper - step) ?? 0), amount(one.total), share(one.total)],
      orders: [...one.group.map(label), one.counts.get(upper - step) ?? 0, one.total, one.total],
    }))
    : [...series[0].counts].map(([slice, count]) => ({
      key: String(slice),
      cells: () => [moment(slice, step), amount(count), share(count)],
      orders: [slice, count, count],
    }));

  const sort = params.get("sort") ?? "";
  const named = columns.indexOf(sort.replace(/^-/, ""));
  const [column, descending] = named < 0
    ? [columns.indexOf(by.length ? figure : "Bucket"), true]
    : [named, sort[0] === "-"];
  rows.sort(({ orders: { [column]: a } }, { orders: { [column]: b } }) =>
    (descending ? -1 : 1) * (typeof a === "string" ? compare(a, b) : a - b)
  );
  const kind = (
    /** @type {number} */ at,
  ) => (at < Math.max(by.length, 1) ? "" : at === columns.length - 1 ? "figure share" : "figure");
  const heads = columns.map((name, at) => {
    const onclick = () => {
      params.set("sort", (at === column ? !descending : kind(at)) ? `-${name}` : name);
      changed();
    };
    const order = at === column && (descending ? "descending" : "ascending");
    return h(
      "th",
      { scope: "col", class: kind(at), "aria-sort": order },
      h("button", { class: "link", onclick }, name),
    );
  });
  const body = rows.slice(0, MAX_ROWS).map(({ key, cells }) =>
    h("tr", { "data-key": key }, cells().map((cell, at) => h("td", { class: kind(at) }, cell)))
  );
  const more = rows.length > MAX_ROWS && h("caption", {}, `The first ${MAX_ROWS} of ${whole(rows.length)} rows`);
  return h("table", {}, more, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, body));
}
