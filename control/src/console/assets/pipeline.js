// One source and its routes as a picture: a tree of nested lists, whose branches the style sheet draws.

import { bar, h } from "./dom.js";
import { bytes, compact, counted, duration } from "./format.js";

/** @import {Activity, Route, Source} from "./api.js" */

/** Every other state is a failure. @type {Record<string, string>} */
const TONES = { running: "good", paused: "warn", waiting: "warn", starting: "idle" };

/** @param {string} route */
export const routeLink = (route) => h("a", { href: `#/route?${new URLSearchParams({ route })}` }, route);

/**
 * @param {Source} source @param {Route[]} routes Those to draw. @param {number} count How many the source has.
 * @param {((route: Route) => void) | null} toggle Pauses or resumes. Null for the read-only token.
 */
export function pipeline({ name, tailer, router }, routes, count, toggle) {
  const branches = routes.map((route) => {
    const sinks = route.sinks.map((sink) =>
      twig(sink.publisher.rate, stage(`${sink.kind} sink`, sink.name, sink.publisher))
    );
    const rate = route.steps?.rate ?? Math.max(...route.sinks.map((sink) => sink.publisher.rate));
    return twig(rate, head(route, toggle), h("ul", {}, sinks));
  });
  const routing = twig(
    router.rate,
    stage("router", counted(count, "route"), router),
    routes.length > 0 && h("ul", {}, branches),
  );
  return h(
    "section",
    { class: "card pipeline", "data-key": `source ${name}`, "aria-label": `The pipeline of ${name}` },
    stage("source", name, tailer),
    h("ul", {}, routing),
  );
}

/** @param {number} rate @param {import("./dom.js").Child[]} parts */
const twig = (rate, ...parts) => h("li", { class: rate > 0 && "flowing" }, ...parts);

/** @param {Route} route @param {((route: Route) => void) | null} toggle */
function head(route, toggle) {
  const verb = route.paused ? "Resume" : "Pause";
  const letters = `#/dead-letters?${new URLSearchParams({ route: route.name })}`;
  const dead = counted(route.dead_letters, "dead letter");
  const actions = h(
    "div",
    { class: "actions" },
    toggle &&
      h(
        "button",
        { "aria-label": `${verb} ${route.name}`, "data-key": route.name, onclick: () => toggle(route) },
        verb,
      ),
    route.dead_letters > 0 && (toggle ? h("a", { href: letters }, dead) : h("span", {}, dead)),
  );
  const link = routeLink(route.name);
  if (route.steps) return stage("route · steps", route.name, route.steps, actions, link);
  return h("div", { class: "stage" }, h("span", { class: "kind" }, "route"), h("h3", {}, link), actions);
}

/** @param {string} kind @param {string} name @param {Activity} activity @param {Node} [actions] @param {Node} [link] */
function stage(kind, name, activity, actions, link) {
  const { state, rate, lag_ms: lag, queue_bytes: queued, queue_limit_bytes: limit, oplog_seconds_left: oplog } =
    activity;
  const tone = TONES[state] ?? "bad";
  const figures = [["Rate", `${compact(rate)}/s`], ["Lag", duration(lag)]];
  if (limit) figures.push(["Queue", bytes(queued)]);
  if (activity.waiting_documents !== null) figures.push(["Waiting", compact(activity.waiting_documents)]);
  if (oplog !== null) figures.push(["Oplog", duration(oplog * 1000)]);
  return h(
    "div",
    { class: `stage ${tone}`, title: activity.owner && `Run by ${activity.owner}` },
    h("span", { class: "kind" }, kind),
    h("span", { class: `state ${tone}` }, state.replace("_", " ")),
    h("h3", {}, link ?? name),
    h("dl", {}, figures.map(([term, value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value)))),
    limit > 0 && bar(`How full the queue of ${name} is`, queued, limit),
    actions,
  );
}
