// Dead letters, by cause and one by one, to look into, replay or discard.

import { act, call, poll, stream } from "./api.js";
import { empty, failure, field, h, patch, prose, select } from "./dom.js";
import { documentLink } from "./explain.js";
import { counted, moment, sum, whole } from "./format.js";
import { pretty } from "./json.js";

/** @import {Cause, Counts, Letter, Route} from "./api.js" */

const SHOWN = 100;
/** On a route's page. */
const SHOWN_BESIDE_OTHERS = 5;
const SHOWN_CAUSES = 20;
/** Each button's name and text, what it does, and its flags. @type {[string, string, string, object][]} */
const REPLAYS = [
  ["replay", "Replay", "Send the same payload again", {}],
  ["rerun", "Rerun", "Pass the original change through today's steps", { rerun: true }],
  ["current", "Send current", "Read the document as it is now", { current: true }],
];

/**
 * @param {import("./main.js").Context} context @param {boolean} isFixed The route cannot be changed.
 * @returns {ReturnType<import("./main.js").Page>}
 */
export function letters({ root, signal, params, save, refresh }, isFixed = false) {
  const limit = isFixed ? SHOWN_BESIDE_OTHERS : SHOWN;
  /** @type {Route[]} */
  let routes = [];
  /** @type {Letter[] | undefined} */
  let listed;
  /** The buttons for many letters act only on those that this has counted. @type {Counts | undefined} */
  let counts;
  /** After an action the old counts stay on the page, so that nothing moves, but their buttons are off. */
  let isCounted = false;
  /** @type {unknown} */
  let unlisted;
  /** What came of the last action: an error, or one line and its warnings. @type {Error | string[] | undefined} */
  let outcome;
  let isBusy = false;
  /** Counting reads every letter, so it is repeated only when this is out of date. */
  let countedFor = "";
  /** The JSON of each letter that is unfolded. @type {Map<string, string>} */
  const events = new Map();

  const chosen = () => params.get("route") ?? "";
  const stored = () => sum(routes.filter((it) => !chosen() || it.name === chosen()).map((it) => it.dead_letters));

  const relist = poll(signal, 2000, async () => {
    const found = await Array.fromAsync(stream("ListDeadLetters", { route: chosen(), limit }, signal)).catch((
      /** @type {Error} */ error,
    ) => error);
    [listed, unlisted] = found instanceof Error ? [listed, found] : [found, undefined];
    draw();
  });

  const recount = poll(signal, 500, async () => {
    const [route, state] = [chosen(), `${chosen()} ${stored()} ${listed?.[0]?.time}`];
    if (state === countedFor || isBusy || !listed) return;
    countedFor = state;
    const found = await act("CountDeadLetters", { route }, signal).catch(() => null);
    if (!found) countedFor = "";
    else if (route === chosen() && countedFor === state) [counts, isCounted] = [found, true];
    draw();
  });

  function reload() {
    [isCounted, countedFor] = [false, ""];
    relist();
    recount();
    draw();
  }

  /** @param {"Replay" | "Discard"} verb @param {object} request */
  async function settle(verb, request) {
    [isBusy, outcome] = [true, [`${verb}ing…`]];
    draw();
    try {
      const { count, warnings } = await act(`${verb}DeadLetters`, request);
      outcome = [`${verb}ed ${counted(count, "dead letter")}.`, ...warnings];
    } catch (error) {
      outcome = /** @type {Error} */ (error);
    }
    isBusy = false;
    refresh();
    reload();
  }

  /** @param {object} request @param {number} count How many letters it takes. */
  function buttons(request, count) {
    const [what, disabled] = [counted(count, "dead letter"), isBusy || !count];
    const replays = REPLAYS.map(([name, text, title, flags]) => {
      const onclick = () =>
        (count === 1 || confirm(`${title}, for ${what}?`)) && settle("Replay", { ...request, ...flags });
      return h("button", { name, title, disabled, onclick }, text);
    });
    const onclick = () => confirm(`Discard ${what}? This cannot be undone.`) && settle("Discard", request);
    return [...replays, h("button", { name: "discard", class: "danger", disabled, onclick }, "Discard")];
  }

  /** @param {string} id */
  async function unfold(id) {
    if (!events.delete(id)) {
      await call("ShowDeadLetter", { id }).then(({ event }) => events.set(id, event), (error) => (outcome = error));
    }
    draw();
  }

  /** @param {Cause} group */
  function causeRow({ cause, count }) {
    const request = { route: chosen(), cause, whole_cause: true, until: counts?.until };
    return h(
      "li",
      { "data-key": cause },
      h("strong", {}, whole(count)),
      h("span", { class: "cause" }, prose(cause)),
      h("div", { class: "actions" }, buttons(request, isCounted ? count : 0)),
    );
  }

  /** @param {Letter} letter */
  function card({ id, route, sink, stage, cause, fix, response, time, op, namespace, key }) {
    const event = events.get(id);
    const where = `${sink ? `${route}/${sink}` : `${route}, in the ${stage}`} · ${moment(Date.parse(time))}`;
    return h(
      "article",
      { class: "card letter", "data-key": id },
      h("h2", {}, h("span", { class: `op ${op}` }, op), namespace, documentLink(namespace, key)),
      h("p", { class: "quiet" }, where),
      h("p", { class: "cause" }, prose(cause)),
      fix && h("p", {}, h("strong", {}, "Fix: "), prose(fix)),
      h(
        "div",
        { class: "actions" },
        h("button", { name: "show", "aria-expanded": String(event !== undefined), onclick: () => unfold(id) }, "Event"),
        buttons({ id }, 1),
      ),
      response && h("pre", { class: "json response", "data-key": "response" }, response),
      event !== undefined && pretty(event),
    );
  }

  function controls() {
    const choose = (/** @type {string} */ route) => {
      params.set("route", route);
      listed = counts = undefined;
      save();
      reload();
    };
    const offered = routes.filter((route) => route.dead_letters > 0 || route.name === chosen());
    const choices = [["", "All routes"], ...offered.map((it) => [it.name, `${it.name} (${whole(it.dead_letters)})`])];
    const total = isCounted && counts ? counts.total : 0;
    const all = buttons({ route: chosen(), until: counts?.until }, total);
    return h(
      "section",
      { class: "card controls all" },
      h("div", { class: "wide" }, !isFixed && field("Route", select("route", choices, chosen(), choose))),
      h("div", { class: "actions" }, isCounted ? `All ${whole(total)}:` : "Counting…", all),
    );
  }

  function draw() {
    const [causes, total] = [counts?.causes ?? [], counts?.total ?? stored()];
    const more = causes.length - SHOWN_CAUSES;
    patch(
      root,
      (!isFixed || total > 0) && controls(),
      failure(outcome) || (!root.closest(".stale") && failure(unlisted)),
      Array.isArray(outcome) && h(
        "div",
        { class: `notice ${outcome.length > 1 ? "warn" : "good"}`, role: "status" },
        outcome.map((line) => h("p", {}, prose(line))),
      ),
      causes.length > 0 && h(
        "ul",
        { class: "card flush causes", "aria-label": "Dead letters by cause" },
        causes.slice(0, SHOWN_CAUSES).map(causeRow),
        more > 0 && h("li", { class: "quiet" }, `And ${counted(more, "rarer cause")}.`),
      ),
      listed?.length === 0 &&
        empty("No dead letters", "An event that a script or a sink rejects waits here, with its cause."),
      listed?.map(card),
      total > limit &&
        h("p", { class: "quiet", "data-key": "more" }, `These are the first ${limit} of ${whole(total)}.`),
    );
  }

  return (status) => {
    routes = status.routes;
    draw();
  };
}
