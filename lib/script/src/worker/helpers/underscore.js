// `_`: the functions of Underscore that scripts written for monstache commonly call, with the same meanings.

/** @typedef {Record<string, (...values: any[]) => any>} Functions */

(() => {
  /** @type {(value: any) => boolean} */
  const isObject = (value) => Object(value) === value;
  /** @type {(value: any) => string[]} */
  const keys = (value) => (isObject(value) ? Object.keys(value) : []);
  /** @type {(list: any) => any[]} */
  const values = (list) => (Array.isArray(list) ? list : keys(list).map((key) => list[key]));
  /** @type {(list: any) => [any, any][]} */
  const entries = (list) => (Array.isArray(list) ? [...list.entries()] : keys(list).map((key) => [key, list[key]]));

  /** A function, the fields that an item must have, or a field's name. @type {(by: any) => Function} */
  function judge(by) {
    if (typeof by === "function") return by;
    if (isObject(by)) return (/** @type {any} */ item) => keys(by).every((key) => item?.[key] === by[key]);
    return (/** @type {any} */ item) => (by == null ? item : item?.[by]);
  }

  /** @type {(list: any, by: any) => {item: any, result: any}[]} */
  const judged = (list, by) => entries(list).map(([key, item]) => ({ item, result: judge(by)(item, key, list) }));

  /** @type {(object: any, names: any[], wanted: boolean) => object} */
  function choose(object, names, wanted) {
    const listed = names.flat(Infinity).map(String);
    const test = typeof names[0] === "function" ? names[0] : undefined;
    const chosen = keys(object).filter((key) =>
      (test ? !!test(object[key], key, object) : listed.includes(key)) === wanted
    );
    return Object.fromEntries(chosen.map((key) => [key, object[key]]));
  }

  /** @type {(a: any, b: any) => boolean} */
  function isEqual(a, b) {
    if (!isObject(a) || !isObject(b)) return Object.is(a, b);
    if (Object.getPrototypeOf(a) !== Object.getPrototypeOf(b)) return false;
    if (typeof a.toJSON === "function") return a.toJSON() === b.toJSON();
    return keys(a).length === keys(b).length &&
      keys(a).every((key) => Object.hasOwn(b, key) && isEqual(a[key], b[key]));
  }

  /** @type {Functions} */
  const _ = {
    keys,
    isObject,
    isEqual,
    values: (object) => [...values(object)],
    pairs: (object) => keys(object).map((key) => [key, object[key]]),
    has: (object, key) => object != null && Object.hasOwn(object, key),
    pick: (object, ...names) => choose(object, names, true),
    omit: (object, ...names) => choose(object, names, false),
    extend: (object, ...others) => Object.assign(object, ...others),
    defaults(object, ...others) {
      for (const [key, value] of others.flatMap(entries)) if (object[key] === undefined) object[key] = value;
      return object;
    },
    clone: (value) => (Array.isArray(value) ? [...value] : isObject(value) ? { ...value } : value),
    mapObject: (object, by) =>
      Object.fromEntries(entries(object).map(([key, item]) => [key, judge(by)(item, key, object)])),
    each: (list, act) => judged(list, act) && list,
    map: (list, by) => judged(list, by).map((row) => row.result),
    filter: (list, by) => judged(list, by).flatMap((row) => (row.result ? [row.item] : [])),
    reject: (list, by) => judged(list, by).flatMap((row) => (row.result ? [] : [row.item])),
    find: (list, by) => entries(list).find(([key, item]) => judge(by)(item, key, list))?.[1],
    some: (list, by) => entries(list).some(([key, item]) => judge(by)(item, key, list)),
    every: (list, by) => entries(list).every(([key, item]) => judge(by)(item, key, list)),
    reduce(list, step, ...start) {
      const rest = entries(list);
      const first = start.length ? start[0] : rest.shift()?.[1];
      return rest.reduce((total, [key, item]) => step(total, item, key, list), first);
    },
    contains: (list, item) => values(list).includes(item),
    sortBy: (list, by) =>
      judged(list, by)
        .sort((a, b) => Number(a.result > b.result) - Number(a.result < b.result))
        .map((row) => row.item),
    groupBy: (list, by) => ({ ...Object.groupBy(values(list), (item, at) => judge(by)(item, at, list)) }),
    indexBy: (list, by) => Object.fromEntries(judged(list, by).map((row) => [row.result, row.item])),
    size: (list) => (typeof list === "string" ? list : values(list)).length,
    first: (list, count) => (count == null ? list?.[0] : values(list).slice(0, count)),
    last: (list, count) => (count == null ? list?.at(-1) : values(list).slice(Math.max(0, list.length - count))),
    compact: (list) => values(list).filter(Boolean),
    flatten: (list, shallow) => values(list).flat(shallow ? 1 : Infinity),
    uniq(list, by) {
      const seen = new Set();
      return judged(list, by === true || by === false ? null : by).flatMap((row) =>
        !seen.has(row.result) && seen.add(row.result) ? [row.item] : []
      );
    },
    union: (...lists) => [...new Set(lists.flatMap(values))],
    without: (list, ...items) => values(list).filter((item) => !items.includes(item)),
    difference: (list, ...others) => _.without(list, ...others.flatMap(values)),
    isEmpty: (value) => _.size(value) === 0,
    isArray: Array.isArray,
    isString: (value) => typeof value === "string",
    isNumber: (value) => typeof value === "number",
    isBoolean: (value) => typeof value === "boolean",
    isFunction: (value) => typeof value === "function",
    isDate: (value) => value instanceof Date,
    isNull: (value) => value === null,
    isUndefined: (value) => value === undefined,
  };
  const synonyms = { forEach: _.each, pluck: _.map, where: _.filter, findWhere: _.find, any: _.some, all: _.every };
  return { ..._, ...synonyms, assign: _.extend, includes: _.contains, unique: _.uniq };
})();
