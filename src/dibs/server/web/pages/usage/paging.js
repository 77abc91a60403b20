// Searches a long list, and shows it a part at a time.

import { field, pager, searchBox } from "../parts.js";
import { number } from "../words.js";

/** Returns the items to show, and their pager. The address keeps the position under the name `key`. */
export function pageOf(items, size, key, { query, change }) {
  const asked = Math.trunc(Number(query[key]));
  const first = asked > 0 && asked < items.length ? asked : 0;
  const shown = items.slice(first, first + size);
  const buttons = pager(
    `${number(first + 1)}–${number(first + shown.length)} of ${number(items.length)}`,
    ["Previous", first > 0 && (() => change({ [key]: Math.max(0, first - size) }))],
    ["Next", first + size < items.length && (() => change({ [key]: first + size }))],
  );
  return [shown, buttons];
}

/** Builds a search box with a label that stays in view. */
export function searchField(label, example, value, onSearch) {
  const input = searchBox(label, value, onSearch);
  input.placeholder = example;
  return field(label, input);
}

/** Whether any of the names has the text that was searched for, in either case. */
export const matches = (search = "", ...names) =>
  names.some((name) => name.toLowerCase().includes(search.toLowerCase()));
