// What is wrong, with its fix, and the choice that a held sweep waits for.

import { act } from "./api.js";
import { h, prose } from "./dom.js";
import { counted, moment, whole } from "./format.js";

/** @import {Activity, Problem, Route, Source} from "./api.js" */
/** @typedef {{name: string, activity: Activity, route?: string}} Part */

const SHOWN = 20;

/** Every stage of these sources and routes. @param {Source[]} sources @param {Route[]} routes @returns {Part[]} */
export function parts(sources, routes) {
  return [
    ...sources.flatMap(({ name, tailer, router }) => [
      { name: `Source ${name}`, activity: tailer },
      { name: `Router of ${name}`, activity: router },
    ]),
    ...routes.flatMap(({ name, steps, sinks }) => [
      ...steps ? [{ name: `Steps of ${name}`, activity: steps }] : [],
      ...sinks.map((sink) => ({ name: `Sink ${name}/${sink.name}`, activity: sink.publisher, route: name })),
    ]),
  ];
}

/**
 * Held sweeps come first.
 * @param {Part[]} all
 * @param {((outcome: unknown) => void) | null} decided Hears of a sweep's decision. Null for the read-only token.
 */
export function notices(all, decided) {
  const held = all.filter((part) => part.activity.held_sweep).map((part) => () => sweep(part, decided));
  const others = all.flatMap(({ name, activity: { problem, gaps, held_sweep } }) => [
    ...problem && !held_sweep ? [() => notice("bad", name, "since", problem)] : [],
    ...gaps.map((gap) => () => notice("warn", `${name} missed changes`, "at", gap)),
  ]);
  const more = held.length + others.length - SHOWN;
  return [
    ...[...held, ...others].slice(0, SHOWN).map((draw) => draw()),
    more > 0 &&
    h("p", { class: "quiet", "data-key": "more" }, `And ${whole(more)} more; each route's page has its own.`),
  ];
}

/** @param {string} level @param {string} title @param {string} when @param {Problem} problem */
export function notice(level, title, when, { time, cause, fix }) {
  return h(
    "div",
    { class: `notice ${level}`, "data-key": "notice" },
    h("strong", {}, title),
    time > 0 && h("span", { class: "quiet" }, ` ${when} ${moment(time)}`),
    h("p", {}, prose(cause)),
    fix && h("p", {}, h("strong", {}, "Fix: "), prose(fix)),
  );
}

/** @param {Part} part @param {((outcome: unknown) => void) | null} decided */
function sweep({ name, route, activity: { held_sweep: held } }, decided) {
  if (!held) return null;
  const documents = counted(held.count, "document");
  // The id makes sure that only the sweep that is shown is decided.
  const decide = (/** @type {object} */ choice) =>
    act("Sweep", { route, id: held.id, ...choice }).then(decided, decided);
  const remove = () =>
    confirm(`Remove ${documents} from the index? This cannot be undone.`) && decide({ confirm: true });
  return h(
    "div",
    { class: "notice warn sweep", "data-key": `sweep ${name}` },
    h("strong", {}, `${name} holds a sweep`),
    h("span", { class: "quiet" }, ` since ${moment(held.time)}`),
    h(
      "p",
      {},
      `It would remove ${whole(held.count)} of ${counted(held.total, "document")} from the index.`,
      held.unproven > 0 && ` The sink cannot show that it wrote ${whole(held.unproven)} of them.`,
    ),
    held.sample.length > 0 && h("p", {}, "For example: ", h("code", {}, held.sample.join(", "))),
    decided && h(
      "div",
      { class: "actions" },
      h("button", { name: "confirm", class: "danger", onclick: remove }, `Remove ${documents}`),
      h("button", { name: "cancel", onclick: () => decide({ cancel: true }) }, "Keep them"),
    ),
  );
}
