// Gives a script its globals, on top of the few functions that Rust provides.

/**
 * @typedef {object} Native
 * @property {(line: string) => void} log
 * @property {(value: unknown) => string | null} binary
 * @property {(request: {stages: unknown, options: unknown}) => object[]} search
 * @property {(isId: boolean, text: string | null) => {value: any}} parse
 * @property {() => object} underscore
 *
 * @typedef {{sort?: object, limit?: number, select?: object} | undefined} Options
 */

((/** @type {Native} */ native) => {
  /** @param {unknown} value */
  function show(value) {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    try {
      return JSON.stringify(value, (_key, part) => (typeof part === "bigint" ? String(part) : part));
    } catch {
      return String(value);
    }
  }

  /** @param {unknown[]} values */
  const log = (...values) => native.log(values.map(show).join(" ").toWellFormed());

  /** @type {(query: Record<string, unknown> | undefined, options: Options, limit?: number) => object[]} */
  function find(query, options, limit) {
    // Left out, as JSON would leave it, an undefined value would match every document.
    const given = Object.values(query ?? {}).includes(undefined)
      ? Object.fromEntries(Object.entries(query ?? {}).map(([name, value]) => [name, value ?? null]))
      : query;
    /** @type {object[]} */
    const stages = [{ $match: given ?? {} }];
    if (options?.sort && Object.keys(options.sort).length) stages.push({ $sort: options.sort });
    if (limit) stages.push({ $limit: limit });
    if (options?.select && Object.keys(options.select).length) stages.push({ $project: options.select });
    return native.search({ stages, options });
  }

  /** @param {unknown[]} given */
  function ObjectId(...given) {
    const id = native.parse(true, given.length ? String(given[0]) : null).value;
    // A script sees an ObjectId as a string, which `new` cannot return.
    return new.target ? { toJSON: () => id, toString: () => String(id) } : id;
  }

  /** @param {unknown} digits */
  function NumberDecimal(digits) {
    return native.parse(false, String(digits)).value;
  }

  Object.assign(globalThis, {
    ObjectId,
    NumberDecimal,
    Decimal128: NumberDecimal,
    console: { log, info: log, warn: log, error: log, debug: log },
    /** @param {unknown} value */
    stringFromBinData: (value) => native.binary(value),
    /** @type {(id: unknown, options: Options) => object | null} */
    findId: (id, options) => find({ _id: { $eq: id ?? null } }, options, 1)[0] ?? null,
    /** @type {(query: Record<string, unknown>, options: Options) => object | null} */
    findOne: (query, options) => find(query, options, 1)[0] ?? null,
    /** @type {(query: Record<string, unknown>, options: Options) => object[]} */
    find: (query, options) => find(query, options, options?.limit),
    /** @type {(stages: object[], options: Options) => object[]} */
    pipe: (stages, options) => native.search({ stages, options }),
  });

  // Few scripts use `_`, so it is parsed when one first does.
  /** @param {unknown} value */
  const set = (value) => Object.defineProperty(globalThis, "_", { value, writable: true, configurable: true });
  Object.defineProperty(globalThis, "_", {
    get: () => Reflect.get(set(native.underscore()), "_"),
    set,
    configurable: true,
  });
});
