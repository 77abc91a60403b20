// Writes and reads the timeline's times, which are to the minute.

import { DAY, HOUR, MINUTE, clock, exactDuration, sameDay, when } from "../words.js";

export const minuteBefore = (moment) => Math.floor(moment / MINUTE) * MINUTE;
export const minuteAfter = (moment) => Math.ceil(moment / MINUTE) * MINUTE;

/** Gives a time as a `datetime-local` field holds it. The first ten characters suit a `date` field. */
export const fieldValue = (moment) =>
  new Date(moment - new Date(moment).getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);

/** An end is rounded up, so that the capacity is free at the time that is shown. */
export const endText = (moment) => when(minuteAfter(moment));

export const periodText = (from, to, link = "–") =>
  `${when(from)} ${link} ${sameDay(from, minuteAfter(to)) ? clock(minuteAfter(to)) : endText(to)}`;

export const lengthText = (ms) => exactDuration(Math.max(1, Math.round(ms / MINUTE)) * MINUTE);

const LENGTH_PART = /(\d+(?:\.\d+)?) *(weeks?|w|days?|d|hours?|h|minutes?|min|m) */g;
const UNITS = { w: 7 * DAY, d: DAY, h: HOUR, m: MINUTE };

/** Reads a length such as `90m`, `1.5h` or `1d 12h`, or returns NaN. */
export function parseLength(given) {
  const text = given.trim().toLowerCase();
  if (!text || text.replace(LENGTH_PART, "")) return NaN;
  return [...text.matchAll(LENGTH_PART)].reduce((sum, [, count, unit]) => sum + count * UNITS[unit[0]], 0);
}
