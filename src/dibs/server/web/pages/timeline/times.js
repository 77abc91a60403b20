// Writes the timeline's times: to the minute, and with the year unless that is the present one.

import { now } from "../live.js";
import { DAY, HOUR, MINUTE, clock, dateFormat, day } from "../words.js";

export const fullDate = dateFormat({ weekday: "short", day: "numeric", month: "short", year: "numeric" });
export const shortDate = dateFormat({ day: "numeric", month: "short" });

export const minuteBefore = (moment) => Math.floor(moment / MINUTE) * MINUTE;
export const minuteAfter = (moment) => Math.ceil(moment / MINUTE) * MINUTE;

/** Gives a time as a `datetime-local` field holds it. The first ten characters suit a `date` field. */
export const fieldValue = (moment) =>
  new Date(moment - new Date(moment).getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);

const sameDay = (one, other) => new Date(one).toDateString() === new Date(other).toDateString();

export const dateText = (moment) =>
  new Date(moment).getFullYear() === new Date(now()).getFullYear() ? day(moment) : fullDate(moment);

export const timeText = (moment) => (sameDay(moment, now()) ? "" : `${dateText(moment)}, `) + clock(moment);

/** An end is rounded up, so that the capacity is free at the time that is shown. */
export const endText = (moment) => timeText(minuteAfter(moment));

export const periodText = (from, to, link = "–") =>
  `${timeText(from)} ${link} ${sameDay(from, minuteAfter(to)) ? clock(minuteAfter(to)) : endText(to)}`;

/** Writes a length with all its days, hours and minutes, as in `1d 2h 30m`. */
export function lengthText(ms) {
  const whole = Math.max(MINUTE, Math.round(ms / MINUTE) * MINUTE);
  const counts = { d: whole / DAY, h: (whole % DAY) / HOUR, m: (whole % HOUR) / MINUTE };
  const given = Object.entries(counts).filter(([, count]) => count >= 1);
  return given.map(([unit, count]) => Math.floor(count) + unit).join(" ");
}

const LENGTH_PART = /(\d+(?:\.\d+)?) *(weeks?|w|days?|d|hours?|h|minutes?|min|m) */g;
const UNITS = { w: 7 * DAY, d: DAY, h: HOUR, m: MINUTE };

/** Reads a length such as `90m`, `1.5h` or `1d 12h`, or returns NaN. */
export function parseLength(given) {
  const text = given.trim().toLowerCase();
  if (!text || text.replace(LENGTH_PART, "")) return NaN;
  return [...text.matchAll(LENGTH_PART)].reduce((sum, [, count, unit]) => sum + count * UNITS[unit[0]], 0);
}
