// Searches a long list, and shows it a part at a time.

import { h } from "./dom.js";
import { button, field } from "./parts.js";
import { number } from "./words.js";

export function pager(text, [back, onBack], [on, onOn]) {
  const steps = [button(back, onBack, { disabled: !onBack }), button(on, onOn, { disabled: !onOn })];
  return (onBack || onOn) && h("div.pager", { key: "pager" }, h("span", {}, text), steps);
}

/**
 * Pages through a list whose answers carry only a cursor to the next page. Going back needs the earlier
 * cursors, so they are kept in the browser's history. `query` and `change` are the page's, as in main.js.
 */
export function cursorPaging(query, change, backLabel, nextLabel) {
  const earlier = () => history.state?.cursors ?? [];
  const go = (cursors, changes) => {
    history.replaceState({ ...history.state, cursors }, "");
    return change(changes);
  };
  return {
    /** Changes the list's filters, and returns to its first page. */
    filter: (changes) => go([], { ...changes, cursor: "" }),
    /** Builds the two buttons. `next` is the cursor of the next page, if there is one. */
    buttons(next) {
      const [cursors, here] = [earlier(), query.cursor ?? ""];
      const turn = (kept, cursor) => async (event) => {
        const list = event.target.closest(".pager").previousElementSibling;
        await go(kept, { cursor });
        if (list?.getBoundingClientRect().top < 0) list.scrollIntoView();
      };
      return pager(
        cursors.length || !here ? `Page ${number(cursors.length + 1)}` : "",
        [backLabel, here && turn(cursors.slice(0, -1), cursors.at(-1) ?? "")],
        [nextLabel, next && turn([...cursors, here], next)],
      );
    },
  };
}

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

export function searchBox(label, value, onSearch) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && onSearch(target.value.trim()), 200);
  };
  return h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    maxlength: 256,
    value,
    oninput,
  });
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
