// The frame: navigation, the token, and the status that every page shares. The URL's fragment names the page.

import { call, hasToken, poll, setToken, Unauthorized } from "./api.js";
import { empty, failure, field, h, patch, prose, submitted } from "./dom.js";
import { explain } from "./explain.js";
import { compact, sum } from "./format.js";
import { configHistory } from "./history.js";
import { letters } from "./letters.js";
import { overview } from "./overview.js";
import { route } from "./route.js";
import { statistics } from "./statistics.js";
import { tail } from "./tail.js";

/**
 * @typedef {object} Context
 * @property {HTMLElement} root
 * @property {AbortSignal} signal Aborted when the page is left.
 * @property {URLSearchParams} params
 * @property {() => void} save Writes `params` to the URL.
 * @property {() => void} refresh Asks for the status now.
 *
 * @typedef {(context: Context) => (status: import("./api.js").Status) => void} Page Gives what hears of each status.
 */

/** The read-only token opens those with `readable`. @type {{path: string, title: string, open: Page, readable?: true}[]} */
const PAGES = [
  { path: "", title: "Overview", open: overview, readable: true },
  { path: "statistics", title: "Statistics", open: statistics, readable: true },
  { path: "tail", title: "Live tail", open: tail },
  { path: "dead-letters", title: "Dead letters", open: letters },
  { path: "explain", title: "Find a document", open: explain },
  { path: "config", title: "Config", open: configHistory },
  { path: "route", title: "Route", open: route, readable: true },
];

const [header, main] = document.querySelectorAll("header, main");
let leave = new AbortController();
let readOnly = false;

function navigate() {
  leave.abort();
  const { signal } = leave = new AbortController();
  const [, path, query] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  const page = PAGES.find((page) => page.path === path) ?? PAGES[0];
  const [alerts, root, params] = [h("div"), h("div", { class: "page" }), new URLSearchParams(query)];
  const save = () => history.replaceState(null, "", `#/${page.path}${params.size ? "?" : ""}${params}`);
  document.title = `${page.title} · Opgate`;
  main.replaceChildren(h("h1", { class: "unseen" }, page.title), alerts, root);
  if (!header.hasChildNodes()) frame(page.path, ["", "Connecting"]);

  /** @type {ReturnType<Page> | undefined} */
  let hear;
  const refresh = poll(signal, 1000, async () => {
    const status = await call("Status").catch((/** @type {Error} */ error) => error);
    if (signal.aborted) return;
    if (status instanceof Unauthorized) return askForToken(hasToken() && status);
    patch(alerts, failure(status));
    root.classList.toggle("stale", status instanceof Error);
    if (status instanceof Error) return frame(page.path, ["bad", "Offline"]);
    readOnly = status.read_only;
    const dead = sum(status.routes.map((route) => route.dead_letters));
    frame(
      page.path,
      !status.revision ? ["", "No config"] : status.healthy ? ["good", "Healthy"] : ["bad", "Needs attention"],
      dead,
    );
    if (readOnly && !page.readable) {
      return patch(root, empty("Not for the read-only token", "This page shows documents or the config."));
    }
    (hear ??= page.open({ root, signal, params, save, refresh }))(status);
  });
}

/** @param {string | null} current The page's path. Null hides the links. @param {string[]} health Tone and text. */
function frame(current, [tone, text], dead = 0) {
  const offered = PAGES.filter((page) => page.open !== route && (page.readable || !readOnly));
  const links = offered.map(({ path, title, open }) =>
    h(
      "a",
      { href: `#/${path}`, "aria-current": path === current && "page" },
      title,
      open === letters && dead > 0 && h("span", { class: "count" }, compact(dead)),
    )
  );
  patch(
    header,
    h("a", { class: "brand", href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "Opgate"),
    current !== null && h("nav", { "aria-label": "Pages" }, links),
    current !== null && readOnly &&
      h("button", { name: "unlock", onclick: () => askForToken(false) }, "Read-only: change token"),
    h("span", { class: `state ${tone}`, role: "status" }, text),
  );
}

/** @param {Error | false} refusal */
function askForToken(refusal) {
  leave.abort();
  frame(null, ["", "Locked"]);
  const input = h("input", {
    name: "token",
    type: "password",
    required: true,
    pattern: "[ -~]+",
    autocomplete: "current-password",
  });
  const onsubmit = submitted(({ token }) => {
    setToken(token.trim());
    navigate();
  });
  const hint = h("p", {}, prose("Enter `OPGATE_TOKEN` or `OPGATE_READ_TOKEN`. It is kept until this tab closes."));
  const button = h("button", { class: "primary" }, "Unlock");
  main.replaceChildren(
    h(
      "form",
      { class: "card token", onsubmit },
      h("h1", {}, "This console needs a token"),
      hint,
      failure(refusal),
      field("Token", input),
      button,
    ),
  );
  input.focus();
}

addEventListener("hashchange", navigate);
navigate();
