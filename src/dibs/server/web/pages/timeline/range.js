// The time range in view, and the local hours and days that mark its axis.

import { now } from "../live.js";
import { DAY, HOUR, MINUTE } from "../words.js";

export const SPANS = new Map([
  ["15m", 15 * MINUTE],
  ["1h", HOUR],
  ["4h", 4 * HOUR],
  ["12h", 12 * HOUR],
  ["2d", 2 * DAY],
  ["7d", 7 * DAY],
  ["30d", 30 * DAY],
]);
const STEPS = [1, 5, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080].map((minutes) => minutes * MINUTE);
const stepOver = (ms) => STEPS.find((step) => step >= ms) ?? STEPS.at(-1);
const startingAt = (moment) => ({ start: new Date(moment).toISOString() });

/** The methods that move or zoom a range return changes to the page's query. */
export class Range {
  /** A range with no `start` follows the clock, with the present a quarter of the way in. */
  constructor({ span, start }, usualSpan) {
    this.name = SPANS.has(span) ? span : usualSpan;
    this.length = SPANS.get(this.name);
    this.start = Date.parse(start) || now() - this.length / 4;
    this.end = this.start + this.length;
    this.snapMs = stepOver(this.length / 60);
  }

  /** Returns the horizontal position of a time, from 0 at the left to 1 at the right. */
  place = (moment) => Math.min(1, Math.max(0, (moment - this.start) / this.length));

  /** Whether any of the step that begins at a time is in view. */
  shows = (moment) => moment + this.snapMs > this.start && moment < this.end;

  snap(moment, round = Math.round) {
    const offset = new Date(moment).getTimezoneOffset() * MINUTE;
    return round((moment - offset) / this.snapMs) * this.snapMs + offset;
  }

  /** Returns the axis's ticks, by the wall clock, so that they stay on the hour when the clocks change. */
  ticks(most) {
    const minutes = stepOver(this.length / most) / MINUTE;
    const first = new Date(this.start);
    const found = new Set();
    for (let step = 0; ; step++) {
      const tick = +new Date(first.getFullYear(), first.getMonth(), first.getDate(), 0, step * minutes);
      if (tick >= this.end) return [...found];
      if (tick > this.start) found.add(tick);
    }
  }

  moved = (parts) => startingAt(this.start + parts * this.length);

  around = (moment) => startingAt(moment - this.length / 2);

  /** Goes to a day, given as `2031-03-01`. A range of less than a day keeps its time of day. */
  onDay(day) {
    const timeOfDay = this.length < DAY ? new Date(this.start).toTimeString().slice(0, 5) : "00:00";
    return startingAt(`${day}T${timeOfDay}`);
  }

  zoomed(name, following) {
    const start = this.start + (this.length - SPANS.get(name)) / 4;
    return { span: name, ...(following ? { start: "" } : startingAt(start)) };
  }

  neighbour(steps) {
    const names = [...SPANS.keys()];
    return names[names.indexOf(this.name) + steps] ?? this.name;
  }

  /** Returns the next shorter span if the planned work would all end within it, and otherwise this one. */
  fittedTo(bars) {
    const ends = bars.map((bar) => Date.parse(bar.end)).filter((end) => end > now());
    const shorter = this.neighbour(-1);
    const fits = ends.every((end) => end < now() + 0.7 * SPANS.get(shorter));
    return ends.length && fits ? shorter : this.name;
  }
}
