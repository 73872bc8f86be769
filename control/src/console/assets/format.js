// Numbers and times as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @type {Record<string, number>} */
const UNITS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 };

/** @param {number} value */
export const whole = (value) => Math.round(value).toLocaleString("en");

/** A count, or a sum with its decimals. @param {number} value */
export const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: 4 });

/** @param {number} value */
export const compact = (value) => COMPACT.format(value < 10 ? Math.round(value * 10) / 10 : Math.round(value));

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(value || 1) / 10));
  return `${(value / 1024 ** power).toFixed(power && value < 10 * 1024 ** power ? 1 : 0)} ${
    ["B", "KiB", "MiB", "GiB"][power]
  }`;
}

/** @param {number} ms */
export function duration(ms) {
  const unit = Object.keys(UNITS).find((name) => ms >= UNITS[name]);
  return unit ? `${compact(ms / UNITS[unit])} ${unit === "m" ? "min" : unit}` : `${Math.round(ms)} ms`;
}

/** @param {string} span Such as `5m`. */
export const millis = (span) => parseInt(span) * UNITS[span.slice(-1)];

/** Local time as `2026-03-01T10:15:00`. @param {number} ms */
export const local = (ms) => new Date(ms - new Date(ms).getTimezoneOffset() * UNITS.m).toISOString().slice(0, -5);

/** How far the zone's clock is ahead of UTC at this time. @param {number} ms @param {string} timeZone */
export function utcOffset(ms, timeZone) {
  const name = new Date(ms).toLocaleTimeString("en", { timeZone, timeZoneName: "longOffset" });
  const [, sign, hours, minutes] = /GMT([+-])(\d+):(\d+)/.exec(name) ?? ["", "+", "0", "0"];
  return (sign === "-" ? -1 : 1) * (Number(hours) * UNITS.h + Number(minutes) * UNITS.m);
}

/** When a bucket starts. A day is given as its date in UTC. @param {number} ms @param {number} size */
export function moment(ms, size = UNITS.s) {
  if (size % UNITS.d === 0) return new Date(ms).toISOString().slice(0, -14);
  return local(ms).replace("T", " ").slice(0, size % UNITS.m ? undefined : -3);
}

/** A dimension's value, given as JSON. @param {string} json */
export const label = (json) => (json === "null" ? "(none)" : json.startsWith('"') ? JSON.parse(json) || '""' : json);
