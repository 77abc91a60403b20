// Searches the whole of a log on the server, and lists the lines that match.

import { get } from "../../api.js";
import { h, update } from "../../dom.js";
import { button } from "../../parts.js";
import { number, plural, problem } from "../../words.js";
import { rowNodes } from "./rows.js";

const AT_A_TIME = 100;
const MOST_LISTED = 1000;

/** `options` returns the attempt and the stream to search. */
export function logSearch(path, pane, options, signal) {
  const input = h("input", {
    type: "search",
    placeholder: "Search the whole output",
    "aria-label": "Search the whole output",
    maxlength: 256,
    oninput: () => input.value || start(),
  });
  const onsubmit = (event) => {
    event.preventDefault();
    start();
  };
  const form = h("form.find", { role: "search", onsubmit }, input, h("button", {}, "Find"));
  const status = h("span", { role: "status" });
  const more = button("Find more", () => search.busy || goOn(search));
  const list = h("ol", { "aria-label": "Matching lines" });
  const results = h("div.matches", { hidden: true }, h("p", {}, status, more), list);
  let search = null;

  function start() {
    search = input.value ? { text: input.value, matches: [], count: 0, share: 0, next: null } : null;
    pane.mark(input.value);
    results.hidden = !search;
    if (search) goOn(search);
  }

  async function goOn(own) {
    const enough = own.count + AT_A_TIME;
    Object.assign(own, { busy: true, error: null });
    draw();
    try {
      do {
        const found = await get(path, { ...options(), text: own.text, after: own.next });
        if (own !== search || signal.aborted) return;
        own.matches = [...own.matches, ...found.matches].slice(-MOST_LISTED);
        own.count += found.matches.length;
        Object.assign(own, { next: found.next, share: found.searched / found.size });
        if (!own.chosen && own.count) choose(own.matches[0]);
        draw();
      } while (own.next && own.count < enough);
    } catch (error) {
      own.error = error;
    }
    own.busy = false;
    if (own === search) draw();
  }

  function choose(match) {
    search.chosen = match;
    pane.goTo({ after: match.cursor });
    draw();
  }

  function progress({ count, share, next, busy, error }) {
    const lines = count ? plural(count, "matching line") : "No matching line";
    if (error) return problem(error);
    if (!busy && !next) return `${lines}.`;
    return `${lines} in the first ${number(100 * share, share < 0.01 ? 3 : 0)}%${busy ? "…" : "."}`;
  }

  function draw() {
    const item = (match) => {
      const attributes = { "aria-current": match === search.chosen && "true" };
      const line = rowNodes([{ text: match.line }], search.text);
      return h(
        "li",
        { key: match.cursor },
        button(line, () => choose(match), attributes),
      );
    };
    status.textContent = progress(search);
    more.hidden = !search.next;
    update(list, search.matches.map(item));
  }

  return { form, results, restart: () => search && start() };
}
