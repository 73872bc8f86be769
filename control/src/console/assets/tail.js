// The live tail: a change stream of this page's own, newest first.

import { stream } from "./api.js";
import { empty, failure, field, h, patch, prose, select, submitted } from "./dom.js";
import { counted, local } from "./format.js";
import { MAX_SHOWN, members, pretty } from "./json.js";

const KEPT = 200;

/** @type {import("./main.js").Page} */
export function tail({ root, signal, params, save }) {
  const [form, notes, list] = [h("div"), h("div"), h("ol", { class: "card flush events", "aria-label": "Events" })];
  root.append(form, notes, list);
  /** @type {string[]} */
  let sources = [];
  /** Events not drawn yet. Drawing each as it comes would freeze the page on a busy collection. @type {string[]} */
  let arrived = [];
  /** @type {{stop: AbortController, state: "Opening" | "Listening" | "Stopped", seen: number, warnings?: string[], error?: unknown} | undefined} */
  let run;

  async function listen() {
    run?.stop.abort();
    const own = run =
      /** @type {NonNullable<typeof run>} */ ({ stop: new AbortController(), state: "Opening", seen: 0 });
    arrived = [];
    list.replaceChildren();
    const [source, namespace, query] = ["source", "namespace", "query"].map((name) => params.get(name) ?? "");
    try {
      const request = { source, namespace, query, follow: params.has("follow") };
      for await (const { event, warnings } of stream("Tail", request, AbortSignal.any([signal, own.stop.signal]))) {
        own.state = "Listening";
        own.warnings ??= warnings;
        if (event && run === own) {
          own.seen++;
          if (arrived.push(event.slice(0, MAX_SHOWN + 1)) > KEPT) arrived.shift();
        }
      }
    } catch (error) {
      if (!own.stop.signal.aborted) own.error = error;
    }
    own.state = "Stopped";
  }

  const onsubmit = submitted((values) => {
    for (const name of ["source", "namespace", "query", "follow"]) {
      if (values[name]?.trim()) params.set(name, values[name].trim());
      else params.delete(name);
    }
    save();
    listen();
  });

  /** @param {string} name @param {string} placeholder */
  const input = (name, placeholder, required = false) =>
    h("input", {
      name,
      placeholder,
      required,
      value: params.get(name) ?? "",
      spellcheck: "false",
      autocapitalize: "off",
    });

  function draw() {
    const open = run !== undefined && run.state !== "Stopped";
    const controls = [
      sources.length > 1 &&
      field("Source", select("source", sources.map((name) => [name]), params.get("source") ?? "")),
      h("div", { class: "wide" }, field("Namespace", input("namespace", "shop.orders", true))),
      h("div", { class: "wide wider" }, field("Query", input("query", '{"status": "paid"}'))),
      h(
        "label",
        { class: "check" },
        h("input", { type: "checkbox", name: "follow", checked: params.has("follow") }),
        "Follow matches",
      ),
      h("button", { class: "primary" }, open ? "Restart" : "Start"),
      h("button", { type: "button", disabled: !open, onclick: () => run?.stop.abort() }, "Stop"),
    ];
    patch(form, h("form", { class: "card controls", onsubmit }, controls));
    const tally = run &&
      `${counted(run.seen, "event")}${run.seen > KEPT ? `, of which the newest ${KEPT} are shown` : ""}`;
    patch(
      notes,
      !run && empty("Watch changes as they happen", "Name a collection, a database, or a pattern such as shop.*"),
      failure(run?.error),
      ...(run?.warnings ?? []).map((warning) => h("p", { class: "notice warn" }, prose(warning))),
      run && !run.error &&
        h(
          "p",
          { class: "quiet tally" },
          h("span", { class: `state ${open ? "good" : ""}`, role: "status" }, run.state),
          tally,
        ),
    );
    list.prepend(...arrived.splice(0).reverse().map(entry));
    while (list.children.length > KEPT) list.lastChild?.remove();
  }

  const timer = setInterval(draw, 200);
  signal.addEventListener("abort", () => clearInterval(timer));
  if (params.get("namespace")) listen();
  return (status) => {
    sources = status.sources.map((source) => source.name);
    draw();
  };
}

/** @param {string} json */
function entry(json) {
  const parts = members(json);
  const [op, db, collection, time] = ["op", "db", "collection", "time"].map((name) =>
    JSON.parse(parts.get(name) ?? "null")
  );
  const gist = ["document", "changes", "details", "key"].map((name) => parts.get(name)).find((text) =>
    text && text !== "null"
  );
  const summary = h(
    "summary",
    {},
    h("time", { datetime: time, class: "quiet" }, local(Date.parse(time)).slice(-8)),
    h("span", { class: `op ${op}` }, op),
    h("span", {}, collection ? `${db}.${collection}` : db),
    h("code", {}, gist?.slice(0, 300)),
  );
  const details = h("details", {}, summary);
  details.addEventListener("toggle", () => details.append(pretty(json)), { once: true });
  return h("li", {}, details);
}
