// Makes JavaScript's explicit conversions do what a script means by them for BSON values.

((/** @type {object} */ scalarPrototype) => {
  /**
   * QuickJS converts a string to a string by returning it, and an ObjectId would then still be one. Joining makes a
   * new string.
   * @param {string} text
   */
  const detached = (text) => (text.length === 24 ? "" + text : text);

  /** @type {(object: object, name: string, apply: (original: any, self: unknown, values: any[]) => unknown) => any} */
  function wrap(object, name, apply) {
    const wrapped = new Proxy(Reflect.get(object, name), { apply });
    Reflect.set(object, name, wrapped);
    return wrapped;
  }

  wrap(String.prototype, "toString", (original, self) => detached(original.call(self)));
  String.prototype.constructor = wrap(globalThis, "String", (original, _, values) => detached(original(...values)));

  // A decimal's `valueOf` would round a long one.
  BigInt.prototype.constructor = wrap(
    globalThis,
    "BigInt",
    (original, _, [value]) =>
      original(Object.prototype.isPrototypeOf.call(scalarPrototype, value) ? `${value}` : value),
  );
});
