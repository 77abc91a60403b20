// Puts pages of a log together into rows, and draws those. A page may change rows that earlier pages began.

import { h, update } from "../../dom.js";

const MOST_MARKS = 200; // In one row.
const STYLES = ["colour", "background", "bold", "italic", "underline", "struck"];

/** Returns the spans without their last characters. The server counts code points, and so does this. */
function shortened(spans, count) {
  const kept = [...spans];
  for (let left = count; left > 0 && kept.length; ) {
    const last = kept.pop();
    const letters = [...last.text];
    if (letters.length > left) kept.push({ ...last, text: letters.slice(0, -left).join("") });
    left -= letters.length;
  }
  return kept;
}

/** Returns the spans of each row by its number. A page's `row` is the row on which it begins. */
function compose(pages) {
  const rows = new Map();
  for (const page of pages) {
    for (const { row, drop, spans } of page.rows) {
      const old = drop !== null && rows.get(page.row + row);
      rows.set(page.row + row, old ? shortened(old, drop).concat(spans) : spans);
    }
  }
  return rows;
}

/** Returns the start and the end of each place in a text that has the wanted text, in any case. */
function placesOf(wanted, text) {
  if (!wanted) return [];
  const pattern = new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  const found = text.matchAll(pattern).take(MOST_MARKS);
  return [...found].map((one) => [one.index, one.index + one[0].length]);
}

/** Builds the nodes of one row, with `wanted` marked even where it crosses from one span into the next. */
export function rowNodes(spans, wanted) {
  const places = placesOf(wanted, wanted && spans.map((span) => span.text).join(""));
  let offset = 0;
  return spans.map((span) => {
    const [start, parts] = [offset, []];
    const take = (end) => {
      const text = span.text.slice(offset - start, Math.max(offset, end) - start);
      offset += text.length;
      return text;
    };
    for (const [from, to] of places) {
      if (from < start + span.text.length && to > start) parts.push(take(from), h("mark", {}, take(to)));
    }
    parts.push(take(Infinity));
    const classes = STYLES.filter((name) => span[name]).join(" ");
    const vars = { colour: span.colour ?? "", background: span.background ?? "" };
    return classes ? h("span", { class: classes, vars }, parts) : parts;
  });
}

/** Returns a function that draws pages into an element, and touches only the rows that have changed. */
export function rowPainter(parent) {
  const drawn = new Map();
  const blank = [];
  return (pages, wanted, current) => {
    const rows = compose(pages);
    let [first, end] = pages.length ? [pages[0].row, pages.at(-1).row + pages.at(-1).advance] : [0, 0];
    for (const row of rows.keys()) [first, end] = [Math.min(first, row), Math.max(end, row + 1)];
    for (const [row, { node }] of drawn) {
      if (row >= first && row < end) continue;
      node.remove();
      drawn.delete(row);
    }
    let place = parent.firstChild;
    for (let row = first; row < end; row++) {
      const [spans, old] = [rows.get(row) ?? blank, drawn.get(row)];
      const node = old?.node ?? parent.insertBefore(h("div"), place);
      if (old?.spans !== spans || old.wanted !== wanted) update(node, rowNodes(spans, wanted));
      node.classList.toggle("current", row === current);
      drawn.set(row, { node, spans, wanted });
      place = node.nextSibling;
    }
  };
}
