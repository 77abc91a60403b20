// Draws the axis of time, and the lines that run down from it.

import { h } from "../dom.js";
import { now } from "../live.js";
import { clock, day, fullDate, shortDate } from "../words.js";

const isMidnight = (moment) => new Date(moment).toTimeString().startsWith("00:00");

export function axis(range, ticks, widthPx) {
  const here = range.place(now());
  const apart = (tick, place, px) => Math.abs(range.place(tick) - place) * widthPx > px;
  const legible = ticks.filter((tick) => {
    const halfPx = isMidnight(tick) ? 40 : 28;
    return apart(tick, 0, halfPx) && apart(tick, 1, halfPx) && apart(tick, here, halfPx + 20);
  });
  const labels = legible.map((tick) => {
    const kind = isMidnight(tick) ? "span.axis-label.day" : "span.axis-label";
    return h(kind, { vars: { left: range.place(tick) } }, isMidnight(tick) ? day(tick) : clock(tick));
  });
  const mark = here > 0 && here < 1 && h("span.now", { key: "now", vars: { left: here } }, "now");
  const dates = [h("span.long", {}, fullDate(range.start)), h("span.short", {}, shortDate(range.start))];
  return [h("div.corner", {}, dates), h("div.scale", {}, labels, mark)];
}

export function gridLines(range, ticks) {
  const lines = ticks.map((tick) =>
    h(isMidnight(tick) ? "i.day" : "i", { vars: { left: range.place(tick) } }),
  );
  return [h("b.past", { vars: { width: range.place(now()) } }), lines];
}
