// Shows JSON from its text, because parsing it would round large numbers and reorder keys.

import { h } from "./dom.js";

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"?|[{[][}\]]|[{}[\],:]|[^\s{}[\],:"]+/g;
export const MAX_SHOWN = 100_000;

/** The text of each member of an object. @param {string} json */
export function members(json) {
  /** @type {Map<string, string>} */
  const found = new Map();
  let [depth, name, start] = [0, "", 0];
  for (const { 0: token, index } of json.slice(0, MAX_SHOWN).matchAll(TOKEN)) {
    if (depth === 1 && token === ":") start = index + 1;
    else if (depth === 1 && (token === "," || token === "}")) start = 0;
    else if (depth === 1 && !start) name = token.slice(1, -1);
    if (start) found.set(name, json.slice(start, index + token.length));
    depth += Number(token === "{" || token === "[") - Number(token === "}" || token === "]");
  }
  return found;
}

/** @param {string} json */
export function pretty(json) {
  const tokens = json.slice(0, MAX_SHOWN).match(TOKEN) ?? [];
  const block = h("pre", { class: "json", tabindex: 0 });
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.max(depth, 0))}`;
  tokens.forEach((token, at) => {
    depth += Number(token === "{" || token === "[") - Number(token === "}" || token === "]");
    if (token === "{" || token === "[" || token === ",") block.append(token + line());
    else if (token === "}" || token === "]") block.append(line() + token);
    else if (token === ":") block.append(": ");
    else {block.append(
        h("span", { class: tokens[at + 1] === ":" ? "name" : token[0] === '"' ? "text" : "atom" }, token),
      );}
  });
  if (json.length > MAX_SHOWN) {
    block.append("\n… The rest is too long to show here; the `opgate` command prints it all.");
  }
  return block;
}
