// One route: its problems and rates, its dead letters, its recent deliveries and its config.

import { act, call } from "./api.js";
import { deliveries } from "./deliveries.js";
import { empty, failure, h, patch } from "./dom.js";
import { configText } from "./history.js";
import { letters } from "./letters.js";
import { notices, parts } from "./notices.js";
import { pipeline } from "./pipeline.js";

/** @type {import("./main.js").Page} */
export function route(context) {
  const { root, params, refresh } = context;
  const name = params.get("route") ?? "";
  const [top, sent, dead, config] = [0, 1, 2, 3].map(() => h("div", { class: "page" }));
  // The deliveries come after the buttons, which would otherwise move as the list grows.
  const details = [h("h2", {}, "Dead letters"), dead, h("h2", {}, "Deliveries"), sent, h("h2", {}, "Config"), config];
  root.append(top);
  /** @type {unknown} */
  let outcome;
  /** @type {ReturnType<import("./main.js").Page> | undefined} */
  let hearLetters;
  let revision = 0;

  /** @param {unknown} result */
  function acted(result) {
    outcome = result;
    refresh();
  }

  /** @param {import("./api.js").Status} status */
  function showDetails(status) {
    if (!sent.isConnected) root.append(...details);
    if (!hearLetters) {
      deliveries({ ...context, root: sent });
      hearLetters = letters({ ...context, root: dead }, true);
    }
    hearLetters(status);
    if (revision !== status.revision) {
      revision = status.revision;
      call("ShowConfig", { route: name }).then(
        (shown) => patch(config, h("section", { class: "card" }, configText(shown))),
        (error) => {
          revision = 0;
          patch(config, failure(error));
        },
      );
    }
  }

  return (status) => {
    const own = status.routes.find((route) => route.name === name);
    const source = status.sources.find((source) => source.name === own?.source);
    if (!own || !source) {
      details.forEach((part) => part.remove());
      return patch(top, empty("No such route", `The config has no route “${name}”.`));
    }
    if (!status.read_only) showDetails(status);
    const toggle = () => act(own.paused ? "Resume" : "Pause", { route: name }).then(acted, acted);
    const count = status.routes.filter((route) => route.source === source.name).length;
    patch(
      top,
      h("h2", { class: "title" }, `Route ${name}`),
      failure(outcome),
      notices(parts([source], [own]), status.read_only ? null : acted),
      pipeline(source, [own], count, status.read_only ? null : toggle),
    );
  };
}
