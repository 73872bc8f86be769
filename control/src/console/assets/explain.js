// The search for a document: what each route makes of its changes, and what became of them.

import { stream } from "./api.js";
import { bar, empty, failure, field, h, patch, prose, submitted } from "./dom.js";
import { moment, whole } from "./format.js";
import { members, pretty } from "./json.js";
import { routeLink } from "./pipeline.js";

/** @import {Change, Output, RouteVerdict} from "./api.js" */

/** For each change. */
const SHOWN_ROUTES = 25;
const FIELDS = [
  ["namespace", "Collection", "shop.orders"],
  ["id", "Document id", "1042"],
  ["since", "Since", "2h"],
  ["route", "Routes that contain", ""],
];
/** @type {Record<string, string>} */
const TONES = { matched: "good", delivered: "good", waiting: "warn", failed: "bad", dead_letter: "bad" };

/** A key that leads to this page. Nothing for an event about no document. @param {string} namespace @param {string} key */
export function documentLink(namespace, key) {
  const id = members(key).get("_id");
  return id && h("a", { href: `#/explain?${new URLSearchParams({ namespace, id })}` }, h("code", {}, key));
}

/** @type {import("./main.js").Page} */
export function explain({ root, signal, params, save }) {
  const [progress, notes, changes] = [h("div"), h("ul", { class: "quiet notes" }), h("div", { class: "page" })];
  let stop = new AbortController();

  async function search() {
    stop.abort();
    const own = stop = new AbortController();
    const [namespace, id, since, route] = FIELDS.map(([name]) => params.get(name) ?? "");
    notes.replaceChildren();
    changes.replaceChildren();
    patch(progress, bar("Reading the oplog", 0, 1));
    try {
      for await (const reply of stream("Explain", { namespace, id, since }, AbortSignal.any([signal, own.signal]))) {
        if (own.signal.aborted) return;
        if (reply.change) changes.append(card(reply.change, route));
        else if (reply.note) notes.append(h("li", {}, prose(reply.note)));
        else patch(progress, bar("Reading the oplog", reply.progress ?? 0, 1));
      }
      patch(progress);
    } catch (error) {
      if (!own.signal.aborted) patch(progress, failure(error));
    }
  }

  const onsubmit = submitted((values) => {
    for (const [name] of FIELDS) {
      if (values[name].trim()) params.set(name, values[name].trim());
      else params.delete(name);
    }
    save();
    search();
  });
  const inputs = FIELDS.map(([name, label, placeholder], at) => {
    const input = h("input", {
      name,
      placeholder,
      required: at < 2,
      value: params.get(name) ?? "",
      spellcheck: "false",
    });
    return h("div", { class: "wide" }, field(label, input));
  });
  const form = h("form", { class: "card controls", onsubmit }, inputs, h("button", { class: "primary" }, "Explain"));
  root.append(form, progress, notes, changes);
  if (params.get("namespace") && params.get("id")) search();
  else {patch(
      progress,
      empty("Why did this not fire?", "Name a document, to see what each route makes of its changes."),
    );}
  return () => {};
}

/** @param {Change} change @param {string} wanted A part of the routes' names. */
function card({ op, time, event_id, source, event, routes }, wanted) {
  const chosen = routes.filter(({ route }) => route.includes(wanted));
  if (chosen.length > SHOWN_ROUTES) chosen.sort((a, b) => b.sinks.length - a.sinks.length);
  const more = `These are ${SHOWN_ROUTES} of ${whole(chosen.length)} routes, first those that take it. Name one above.`;
  return h(
    "article",
    { class: "card change" },
    op === "now"
      ? h("h2", {}, "The document as it is now")
      : h("h2", {}, h("span", { class: `op ${op}` }, op), ` ${moment(Date.parse(time))}`),
    folded(event_id ? `Event ${event_id} from ${source}` : `From ${source}`, event),
    h("ul", {}, chosen.slice(0, SHOWN_ROUTES).map(verdict)),
    chosen.length > SHOWN_ROUTES && h("p", { class: "quiet" }, more),
  );
}

/** @param {RouteVerdict} verdict */
function verdict({ route, verdict, condition, detail, notes, sinks }) {
  const lines = sinks.flatMap(({ sink, state, detail, would_send }) => [
    state && h("p", {}, `${sink}: `, label(state), " ", prose(detail)),
    ...would_send.map((output) => folded(`${sink}: ${action(output)}`, output.body)),
  ]);
  return h(
    "li",
    {},
    routeLink(route),
    h(
      "div",
      {},
      h("p", {}, label(verdict, condition && ` by ${condition}`), " ", prose(detail)),
      notes.map((note) => h("p", { class: "quiet" }, prose(note))),
      lines,
    ),
  );
}

/** @param {string} word */
const label = (word, more = "") => h("span", { class: `state ${TONES[word] ?? ""}` }, word.replace("_", " ") + more);

/** @param {Output} output */
const action = ({ method, url, index, id, topic, key, subject, removed, failure }) =>
  failure
    ? `would make a dead letter: ${failure}`
    : [removed ? "would remove" : "would send", method, url, index, id, topic, key, subject].filter(Boolean).join(" ");

/** The JSON is laid out only once it is opened. @param {string} summary @param {string} json */
function folded(summary, json) {
  if (!json) return h("p", { class: "quiet" }, summary);
  const details = h("details", {}, h("summary", { class: "quiet" }, summary));
  details.addEventListener("toggle", () => details.append(pretty(json)), { once: true });
  return details;
}
