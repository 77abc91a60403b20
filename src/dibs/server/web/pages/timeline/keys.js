// The keyboard controls of the timeline.

import { now } from "../live.js";

export const KEYS =
  "Arrows move, with Shift they choose, and Enter books or opens. [ and ] go from bar to bar, + and − zoom, and Home is now.";

export function listenToKeys(board, cursor, { onChosen, onOpen, pan, zoom, follow }) {
  const begin = () => {
    const { range } = cursor;
    const moment = now() > range.start && now() < range.end ? now() : range.start;
    if (!cursor.head && cursor.lanes.length) cursor.moveTo(0, range.snap(moment, Math.ceil));
  };

  function go(lane, time, extend, bar = null) {
    const { range } = cursor;
    cursor.on = bar;
    cursor.moveTo(lane, time, extend);
    cursor.mark.scrollIntoView({ block: "nearest" });
    if (time < range.start - range.snapMs || time >= range.end) pan(time < range.start ? -0.5 : 0.5);
  }

  function jump(way) {
    const { head, range, on } = cursor;
    const { bars } = cursor.lanes[head.lane];
    const at = on ? bars.findIndex((bar) => bar.from === on.from && bar.id === on.id) : -1;
    const nearest =
      way > 0 ? bars.find((bar) => bar.from >= head.time) : bars.findLast((bar) => bar.from < head.time);
    const bar = at < 0 ? nearest : bars[at + way];
    if (bar) go(head.lane, range.snap(Math.max(bar.from, range.start), Math.floor), false, bar);
  }

  const step =
    (lanes, steps) =>
    ({ shiftKey }) => {
      const { head, range } = cursor;
      go(head.lane + lanes, range.snap(head.time + steps * range.snapMs), shiftKey);
    };
  const enter = () =>
    cursor.bars.length ? onOpen(cursor.bars[0], cursor.choice.lanes[0].worker) : onChosen(cursor.choice);
  const home = () => {
    follow();
    cursor.moveTo(cursor.head.lane, cursor.range.snap(now(), Math.ceil));
  };
  const actions = new Map([
    ["ArrowLeft", step(0, -1)],
    ["ArrowRight", step(0, 1)],
    ["ArrowUp", step(-1, 0)],
    ["ArrowDown", step(1, 0)],
    ["[", () => jump(-1)],
    ["]", () => jump(1)],
    ["+", () => zoom(-1)],
    ["=", () => zoom(-1)],
    ["-", () => zoom(1)],
    ["Home", home],
    ["Escape", () => cursor.moveTo(cursor.head.lane, cursor.head.time)],
    ["Enter", enter],
  ]);

  board.addEventListener("focus", () => board.matches(":focus-visible") && begin());
  board.addEventListener("keydown", (event) => {
    const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(event.key);
    if (shortcut || !actions.has(event.key) || !cursor.lanes.length) return;
    event.preventDefault();
    begin();
    actions.get(event.key)(event);
  });
}
