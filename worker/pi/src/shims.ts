// What Pi expects of the web platform, and QuickJS lacks.

/** Pi clones only a call's arguments, which are JSON. */
function clone<T>(value: T): T {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(clone) as T;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, clone(item)])) as T;
}

globalThis.structuredClone ??= clone;
