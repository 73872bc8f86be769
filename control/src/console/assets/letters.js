// Dead letters, with their cause, to look into, replay or discard.

import { call, poll, stream } from "./api.js";
import { empty, failure, field, h, patch, prose, select } from "./dom.js";
import { counted, moment, sum, whole } from "./format.js";
import { pretty } from "./json.js";

/** @import {Letter, Route} from "./api.js" */

const SHOWN = 100;

/** @type {import("./main.js").Page} */
export function letters({ root, signal, params, save, refresh }) {
  /** @type {Route[]} */
  let routes = [];
  /** @type {Letter[] | undefined} */
  let listed;
  /** @type {unknown} */
  let unlisted;
  /** What came of the last action. @type {unknown} */
  let outcome;
  /** The JSON of each letter that is unfolded. @type {Map<string, string>} */
  const events = new Map();

  const reload = poll(signal, 2000, async () => {
    const request = { route: params.get("route") ?? "", limit: SHOWN };
    const found = await Array.fromAsync(stream("ListDeadLetters", request, signal)).catch((
      /** @type {Error} */ error,
    ) => error);
    [listed, unlisted] = found instanceof Error ? [listed, found] : [found, undefined];
    draw();
  });

  /** @param {"Replay" | "Discard"} verb @param {{id: string}[] | {route: string}[]} requests @param {string} what */
  async function settle(verb, requests, what) {
    if (verb === "Discard" && !confirm(`Discard ${what}? This cannot be undone.`)) return;
    outcome = await Promise.all(requests.map((request) => call(`${verb}DeadLetters`, request))).then(
      (replies) => `${verb}ed ${counted(sum(replies.map((reply) => reply.count)), "dead letter")}.`,
      (error) => error,
    );
    refresh();
    reload();
  }

  /** @param {string} id */
  async function unfold(id) {
    if (!events.delete(id)) {
      await call("ShowDeadLetter", { id }).then(({ event }) => events.set(id, event), (error) => (outcome = error));
    }
    draw();
  }

  /** @param {Letter} letter */
  function card({ id, route, sink, stage, cause, fix, time, op, namespace, key }) {
    const event = events.get(id);
    const where = `${sink ? `${route}/${sink}` : `${route}, in the ${stage}`} · ${moment(Date.parse(time))}`;
    return h(
      "article",
      { class: "card letter", "data-key": id },
      h("h2", {}, h("span", { class: `op ${op}` }, op), namespace, key !== "null" && h("code", {}, key)),
      h("p", { class: "quiet" }, where),
      h("p", { class: "cause" }, prose(cause)),
      fix && h("p", {}, h("strong", {}, "Fix: "), prose(fix)),
      h(
        "div",
        { class: "actions" },
        h("button", { name: "show", "aria-expanded": String(event !== undefined), onclick: () => unfold(id) }, "Event"),
        h("button", { name: "replay", onclick: () => settle("Replay", [{ id }], "") }, "Replay"),
        h("button", { class: "danger", onclick: () => settle("Discard", [{ id }], "this dead letter") }, "Discard"),
      ),
      event !== undefined && pretty(event),
    );
  }

  function draw() {
    const chosen = params.get("route") ?? "";
    const affected = routes.filter((route) => route.dead_letters > 0 && (!chosen || route.name === chosen));
    const total = sum(affected.map((route) => route.dead_letters));
    const all = (/** @type {"Replay" | "Discard"} */ verb) => {
      const onclick = () => settle(verb, affected.map(({ name }) => ({ route: name })), counted(total, "dead letter"));
      return h("button", { class: verb === "Discard" && "danger", disabled: !total, onclick }, `${verb} all`);
    };
    const choose = (/** @type {string} */ route) => {
      params.set("route", route);
      save();
      reload();
    };
    const choices = [
      ["", "All routes"],
      ...routes.map((route) => [route.name, `${route.name} (${whole(route.dead_letters)})`]),
    ];
    patch(
      root,
      h(
        "section",
        { class: "card controls" },
        h("div", { class: "wide" }, field("Route", select("route", choices, chosen, choose))),
        h("div", { class: "actions" }, all("Replay"), all("Discard")),
      ),
      failure(outcome) || (!root.classList.contains("stale") && failure(unlisted)),
      typeof outcome === "string" && h("p", { class: "notice good", role: "status" }, outcome),
      listed?.length === 0 &&
        empty("No dead letters", "An event that a script or a sink rejects waits here, with its cause."),
      listed?.map(card),
      total > SHOWN &&
        h("p", { class: "quiet", "data-key": "more" }, `These are the first ${SHOWN} of ${whole(total)}.`),
    );
  }

  return (status) => {
    routes = status.routes;
    draw();
  };
}
