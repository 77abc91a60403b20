// The keyboard controls of the timeline.

import { now } from "../live.js";

export const KEYS =
  "Arrows move, with Shift they choose, and Enter books or opens. [ and ] go from bar to bar, + and − zoom, and Home is now.";

/** `wantedRange` gives the range that has been asked for, which may be ahead of the one that is drawn. */
export function listenToKeys(board, cursor, { wantedRange, change, zoomTo, onChosen, onOpen }) {
  function begin() {
    const range = wantedRange();
    if (!cursor.lanes.length || (cursor.head && range.shows(cursor.head.time))) return;
    const moment = range.shows(now()) ? now() : range.start;
    cursor.moveTo(cursor.head?.lane ?? cursor.lanes[0], range.snap(moment, Math.ceil));
  }

  function go(lane, time, extend, bar = null) {
    cursor.on = bar;
    cursor.moveTo(lane, time, extend);
    cursor.marks.firstChild.scrollIntoView({ block: "nearest" });
    if (!wantedRange().shows(time)) change(wantedRange().around(time));
  }

  function jump(way) {
    const { head, range, on } = cursor;
    const { bars } = head.lane;
    const at = on ? bars.findIndex((bar) => bar.from === on.from && bar.id === on.id) : -1;
    const nearest =
      way > 0 ? bars.find((bar) => bar.from >= head.time) : bars.findLast((bar) => bar.from < head.time);
    const bar = at < 0 ? nearest : bars[at + way];
    if (bar) go(head.lane, range.snap(Math.max(bar.from, range.start), Math.floor), false, bar);
  }

  const step =
    (lanes, steps) =>
    ({ shiftKey }) => {
      const [{ lane, time }, range] = [cursor.head, wantedRange()];
      go(cursor.lanes[lane.number + lanes], range.snap(time + steps * range.snapMs), shiftKey);
    };
  const zoom = (steps) => () => {
    zoomTo(wantedRange().neighbour(steps));
    go(cursor.head.lane, wantedRange().snap(cursor.head.time, Math.floor), false);
  };
  const enter = () => (cursor.bars.length ? onOpen(cursor.bars[0]) : onChosen(cursor.choice));
  const home = () => {
    change({ start: "" });
    go(cursor.head.lane, wantedRange().snap(now(), Math.ceil), false);
  };
  const actions = new Map([
    ["ArrowLeft", step(0, -1)],
    ["ArrowRight", step(0, 1)],
    ["ArrowUp", step(-1, 0)],
    ["ArrowDown", step(1, 0)],
    ["[", () => jump(-1)],
    ["]", () => jump(1)],
    ["+", zoom(-1)],
    ["=", zoom(-1)],
    ["-", zoom(1)],
    ["Home", home],
    ["Escape", () => cursor.moveTo(cursor.head.lane, cursor.head.time)],
    ["Enter", enter],
  ]);

  board.addEventListener("focus", () => board.matches(":focus-visible") && !cursor.dragged && begin());
  board.addEventListener("keydown", (event) => {
    const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(event.key);
    if (shortcut || !actions.has(event.key) || !cursor.lanes.length) return;
    event.preventDefault();
    begin();
    actions.get(event.key)(event);
  });
}
