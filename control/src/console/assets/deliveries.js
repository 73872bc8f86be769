// A route's recent attempts, newest first.

import { call, poll } from "./api.js";
import { failure, field, h, patch, prose, submitted } from "./dom.js";
import { documentLink } from "./explain.js";
import { duration, moment } from "./format.js";

/** @import {Delivery} from "./api.js" */

const SHOWN = 50;
const COLUMNS = ["Time", "Sink", "Change", "Status", "Duration", "Try"];

/** @param {import("./main.js").Context} context */
export function deliveries({ root, signal, params, save }) {
  const list = h("div", { class: "page" });
  const reload = poll(signal, 2000, async () => {
    const ids = params.getAll("id");
    const request = { route: params.get("route"), ids, failed: params.has("failed"), limit: SHOWN };
    const reply = await call("Deliveries", request).catch((/** @type {Error} */ error) => error);
    if (reply instanceof Error) return patch(list, failure(reply));
    const table = h(
      "table",
      {},
      h("thead", {}, h("tr", {}, COLUMNS.map((name) => h("th", { scope: "col" }, name)))),
      h("tbody", {}, reply.deliveries.reverse().map(row)),
    );
    patch(
      list,
      reply.warnings.map((warning) => h("p", { class: "notice warn" }, warning)),
      reply.deliveries.length
        ? h("section", { class: "card flush deliveries", tabindex: 0, "aria-label": "Deliveries" }, table)
        : h("p", { class: "quiet" }, "No such attempts. A publisher keeps only recent ones, until it restarts."),
    );
  });

  const onsubmit = submitted((values) => {
    for (const name of ["id", "failed"]) {
      if (values[name]?.trim()) params.set(name, values[name].trim());
      else params.delete(name);
    }
    save();
    reload();
  });
  const id = h("input", { name: "id", value: params.get("id") ?? "", spellcheck: "false" });
  const failed = h("input", { type: "checkbox", name: "failed", checked: params.has("failed") });
  root.append(
    h(
      "form",
      { class: "card controls", onsubmit },
      h("div", { class: "wide" }, field("Document or event id", id)),
      h("label", { class: "check" }, failed, "Only failures"),
      h("button", {}, "Filter"),
    ),
    list,
  );
}

/** @param {Delivery} delivery */
function row({ time, sink, event_id, op, namespace, key, failed, status, duration_ms, attempt, cause, response }) {
  const cells = [
    moment(Date.parse(time)),
    sink,
    [
      h("span", { class: `op ${op}`, title: `Event ${event_id}` }, op),
      ` ${namespace} `,
      documentLink(namespace, key),
      failed && h("p", { class: "cause" }, prose(cause)),
      failed && h("p", { class: "quiet" }, `Event ${event_id}`),
      response && h("pre", { class: "json response" }, response),
    ],
    h("span", { class: `state ${failed ? "bad" : "good"}` }, String(status || (failed ? "failed" : "ok"))),
    duration(duration_ms),
    String(attempt),
  ];
  return h("tr", { "data-key": `${sink} ${event_id} ${time}` }, cells.map((cell) => h("td", {}, cell)));
}
