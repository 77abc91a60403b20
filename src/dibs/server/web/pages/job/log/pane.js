// The scrolling pane of a log. It holds a few pages, and fetches more as the reader nears either end.

import { get, isOutage, sleep } from "../../api.js";
import { h } from "../../dom.js";
import { button } from "../../parts.js";
import { rowPainter } from "./rows.js";

const TICK_MS = 50;
const POLL_MS = 700;
const RETRY_MS = 3000;
const MOST_WEIGHT = 5000; // Roughly in rows.
const MOST_BEHIND = 4; // A follower who is this many pages behind skips to the end.
const MOST_FRUITLESS = 40; // A progress bar can fill many pages, which together add no row.

const weight = (page) =>
  page.rows
    .flatMap((row) => row.spans)
    .reduce((sum, span) => sum + 0.25 + span.text.length / 150, 1 + Math.max(page.rows.length, page.advance));
const bytesAfter = (page) => page.size - page.offset - page.length;

/** `onChange` is called whenever `state()` may have changed. */
export function logPane(path, signal, onChange) {
  const text = h("div.rows", { role: "log", "aria-live": "off", "aria-label": "Output" });
  const earlier = button("Show earlier output", () => ask("before"), { hidden: true });
  const later = button("Show later output", () => ask("after"), { hidden: true });
  const root = h(
    "div.log",
    { tabindex: 0, role: "group", "aria-label": "Scrolling output", onkeydown, onscroll },
    earlier,
    text,
    later,
  );
  const paintRows = rowPainter(text);
  let [options, pages, marked, currentRow] = [null, [], "", null];
  /** The place that the reader has asked for, until it is shown, and the end that they want extended. */
  let [jump, asked] = [null, null];
  let [following, fruitless, pollAt, retryAt, error] = [true, 0, 0, 0, null];

  const below = () => root.scrollHeight - root.scrollTop - root.clientHeight;
  const isHeavy = () => pages.reduce((sum, page) => sum + page.weight, 0) > MOST_WEIGHT;
  const isSelecting = () => !getSelection().isCollapsed && text.contains(getSelection().anchorNode);

  function onkeydown(event) {
    if (!["Home", "End"].includes(event.key) || event.shiftKey) return;
    event.preventDefault();
    goTo(event.key === "Home" ? { at: 0 } : {});
  }

  function onscroll() {
    if (pages.length && !jump) following = below() < 8 && (following || bytesAfter(pages.at(-1)) <= 0);
    onChange();
  }

  function ask(side) {
    [asked, fruitless, retryAt] = [side, 0, 0];
    root.focus({ preventScroll: true });
  }

  /** Shows a place: `{}` for the end, `{at}` for a share of the log, or `{after}` for a match's cursor. */
  function goTo(place) {
    [jump, asked, retryAt] = [place, null, 0];
  }

  async function fetchPage(place) {
    const page = await get(path, { ...options, ...place });
    return { ...page, row: 0, weight: weight(page) };
  }

  function paint() {
    paintRows(pages, marked, currentRow);
    earlier.hidden = !(pages[0]?.offset > 0);
    later.hidden = following || !pages.length || bytesAfter(pages.at(-1)) <= 0;
  }

  /** Makes a change at the top, and leaves the text under the reader's eyes where it is, or `margin` lower. */
  function paintAbove(margin = 0) {
    const height = text.offsetHeight + earlier.offsetHeight - root.scrollTop;
    paint();
    root.scrollTop = text.offsetHeight + earlier.offsetHeight - height - margin;
  }

  async function show(place) {
    const toEnd = !("at" in place || "after" in place);
    const page = await fetchPage(place);
    const previous = !toEnd && page.offset > 0 && (await fetchPage({ before: page.start }));
    if (place !== jump) return;
    [pages, following, fruitless, currentRow] = [[page], toEnd, 0, "after" in place ? 0 : null];
    paint();
    root.scrollTop = 0;
    if (previous) {
      pages.unshift({ ...previous, row: -previous.advance });
      paintAbove(innerHeight / 5);
    }
    jump = null;
  }

  async function extend(side) {
    const [atTop, held] = [side === "before", pages];
    const edge = pages.at(atTop ? 0 : -1);
    const page = await fetchPage({ [side]: atTop ? edge.start : edge.end });
    if (jump || held !== pages) return;
    const lags = following && !atTop && page.length > 0 && bytesAfter(page) > MOST_BEHIND * page.length;
    if (page.origin !== edge.origin || (lags && !isSelecting())) return goTo({});
    if (atTop || bytesAfter(page) > 0) fruitless = page.advance > 0 ? 0 : fruitless + 1;
    if (!page.length) {
      // Nothing is new, or the rest is on a worker that does not answer.
      if (!atTop) Object.assign(edge, { size: page.size, growing: page.growing });
      if (atTop || bytesAfter(page) > 0) fruitless = MOST_FRUITLESS;
      return;
    }
    if (atTop) pages.unshift({ ...page, row: edge.row - page.advance });
    else pages.push({ ...page, row: edge.row + edge.advance });
    (atTop ? paintAbove : paint)();
    const count = pages.length;
    while (isHeavy() && pages.length > 3) pages.splice(atTop ? -1 : 0, 1);
    if (pages.length === count) return;
    following &&= !atTop;
    (atTop ? paint : paintAbove)();
  }

  /** Returns the end at which a page is due, if one is. */
  function dueSide() {
    const [nearTop, nearBottom] = [root.scrollTop, below()].map((room) => room < 2 * root.clientHeight);
    // A heavy page at one end would push out a page at the other, where the reader also is.
    const mayGrow = fruitless < MOST_FRUITLESS && !(nearTop && nearBottom && isHeavy());
    const last = pages.at(-1);
    const isBehind = bytesAfter(last) > 0;
    const isPolled = following ? last.growing || isBehind : last.growing && !isBehind;
    if (nearBottom && isPolled && performance.now() > pollAt) return "after";
    if (nearTop && mayGrow && pages[0].offset > 0) return "before";
    return nearBottom && mayGrow && isBehind && "after";
  }

  async function step() {
    const side = !jump && pages.length > 0 && (asked ?? dueSide());
    if (!jump && !side) return;
    asked = null;
    try {
      await (side ? extend(side) : show(jump));
      if (side !== "before") pollAt = performance.now() + POLL_MS;
      if (following && !isSelecting()) root.scrollTop = root.scrollHeight;
      error = null;
    } catch (caught) {
      retryAt = performance.now() + RETRY_MS;
      error = isOutage(caught) ? null : caught;
    }
    onChange();
  }

  function state() {
    const [first, last] = [pages[0], pages.at(-1)];
    if (!first) return { error };
    const loaded = last.offset + last.length - first.offset;
    const scrolled = root.scrollTop / (root.scrollHeight - root.clientHeight) || 0;
    return {
      error,
      size: last.size,
      growing: last.growing,
      following,
      jumping: jump !== null,
      isWhole: loaded >= last.size,
      position: following ? last.size : first.offset + scrolled * loaded,
      unordered: pages.some((page) => page.unordered),
      forcedRaw: !options.raw && pages.some((page) => page.raw),
    };
  }

  (async () => {
    while (!signal.aborted) {
      await sleep(TICK_MS);
      if (!signal.aborted && !document.hidden && performance.now() > retryAt) await step();
    }
  })();

  return {
    root,
    state,
    goTo,
    /** Sets the `attempt`, the `stream` and `raw`. If only `raw` changes, the reader keeps their place. */
    open(wanted) {
      const { position, size } = state();
      const stays = pages.length && options.attempt === wanted.attempt && options.stream === wanted.stream;
      goTo(stays && !following ? { at: Math.min(1, position / size || 0) } : {});
      [options, pages, error] = [wanted, [], null];
      paint();
      onChange();
    },
    /** Marks a text wherever the pane shows it. */
    mark(wanted) {
      [marked, currentRow] = [wanted, null];
      paint();
    },
  };
}
