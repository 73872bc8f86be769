// The configs that have been applied, with their differences, to read or to roll back to.

import { act, call, stream } from "./api.js";
import { empty, failure, h, patch, prose } from "./dom.js";
import { counted, moment } from "./format.js";

/** @import {Config, Revision} from "./api.js" */

const SHOWN_LINES = 100;
const SHOWN_CHANGES = 15;
/** @type {Record<string, string>} */
const TONES = { "+": "added", "-": "removed", "@": "name" };

/** @param {Config} shown */
export const configText = ({ config, files }) => [
  h("pre", { class: "json config", tabindex: 0 }, config),
  ...Object.entries(files).sort().flatMap(([name, text]) => [
    h("h3", {}, name),
    h("pre", { class: "json config", tabindex: 0 }, text),
  ]),
];

/** @type {import("./main.js").Page} */
export function configHistory({ root, signal, refresh }) {
  /** @type {Revision[]} */
  let revisions = [];
  /** What came of the last action. @type {unknown} */
  let outcome;
  /** The configs that are unfolded. @type {Map<number, Config>} */
  const configs = new Map();
  let listedAt = 0;
  let isBusy = false;

  /** @param {() => Promise<unknown>} work */
  async function attempt(work) {
    await work().catch((error) => (outcome = error));
    draw();
  }

  /** @param {number} revision */
  async function unfold(revision) {
    if (!configs.delete(revision)) configs.set(revision, await call("ShowConfig", { revision }));
  }

  /** @param {number} revision */
  async function rollBack(revision) {
    const { changes, effects, warnings } = await act("Rollback", { revision, dry_run: true });
    const lines = [...effects, ...changes.map(({ action, kind, name }) => `${action} ${kind} ${name}`), ...warnings];
    const more = lines.length - SHOWN_CHANGES;
    if (more > 0) lines.splice(SHOWN_CHANGES, more, `And ${more} more; \`opgate rollback --dry-run\` lists them all.`);
    const question = `Roll back to revision ${revision}? It makes ${counted(changes.length, "change")}.`;
    if (!confirm([question, ...lines].join("\n"))) return;
    const { pending, revision: stored } = await act("Rollback", { revision });
    outcome = pending.length
      ? new Error(`Revision ${stored} is stored, and not yet in force: ${pending.join("; ")}`)
      : `Revision ${stored} is in force. Correct your config file too.`;
    refresh();
  }

  /** @param {Revision} entry */
  function card({ revision, time, origin, in_force, diff }) {
    const [config, lines] = [configs.get(revision), diff.split("\n").slice(0, -1)];
    const more = lines.length - SHOWN_LINES;
    const show = () => attempt(() => unfold(revision));
    const back = () => {
      [isBusy, outcome] = [true, undefined];
      draw();
      attempt(() => rollBack(revision).finally(() => (isBusy = false)));
    };
    return h(
      "article",
      { class: "card letter revision", "data-key": revision },
      h("h2", {}, `Revision ${revision}`, in_force && h("span", { class: "state good" }, "in force")),
      h("p", { class: "quiet" }, origin, time && ` · ${moment(Date.parse(time))}`),
      h(
        "div",
        { class: "actions" },
        h("button", { name: "show", "aria-expanded": String(Boolean(config)), onclick: show }, "Config"),
        !in_force && h("button", { name: "rollback", disabled: isBusy, onclick: back }, "Roll back"),
      ),
      diff && h(
        "pre",
        { class: "json diff", tabindex: 0 },
        lines.slice(0, SHOWN_LINES).map((line) => h("span", { class: TONES[line[0]] }, `${line}\n`)),
        more > 0 && `… ${counted(more, "more line")}; \`opgate config history\` prints them all.`,
      ),
      config && configText(config),
    );
  }

  function draw() {
    const done = typeof outcome === "string" && h("p", { class: "notice good", role: "status" }, outcome);
    patch(root, failure(outcome), done, revisions.map(card));
  }

  return ({ revision }) => {
    if (!revision) return patch(root, empty("No config yet", prose("Store one with `opgate apply -c opgate.yaml`.")));
    if (revision === listedAt) return;
    listedAt = revision;
    attempt(async () => {
      const listed = await Array.fromAsync(stream("ConfigHistory", {}, signal));
      if (listedAt === revision) revisions = listed;
    });
  };
}
