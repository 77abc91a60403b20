// Formats the API's values as short text, with times in the reader's own time zone.

import { UnknownOutcome } from "./api.js";
import { reworded, withoutCommands } from "./messages.js";

export const [MINUTE, HOUR, DAY] = [60_000, 3_600_000, 86_400_000];

/** Makes a function that formats a moment, given as milliseconds or as the API's text. */
function timeFormat(options) {
  const { format } = new Intl.DateTimeFormat(undefined, options);
  return (moment) => format(new Date(moment));
}

const exact = timeFormat({ dateStyle: "medium", timeStyle: "medium" });

export const clock = timeFormat({ timeStyle: "short" });
export const shortDate = timeFormat({ day: "numeric", month: "short" });
export const day = timeFormat({ weekday: "short", day: "numeric", month: "short" });
export const fullDate = timeFormat({ weekday: "short", day: "numeric", month: "short", year: "numeric" });
export const exactly = (moment) => moment && exact(moment);
export const sameDay = (one, other) => new Date(one).toDateString() === new Date(other).toDateString();
/** Gives a date, with its year unless that is the present one. */
export const dateText = (moment) =>
  new Date(moment).getFullYear() === new Date().getFullYear() ? day(moment) : fullDate(moment);
/** Gives a time to the minute, with its date unless that is today. */
export const when = (moment) => (sameDay(moment, Date.now()) ? "" : `${dateText(moment)}, `) + clock(moment);
export const number = (value, digits = 2) =>
  value.toLocaleString(undefined, { maximumFractionDigits: digits });
// A little must not be rounded to none.
export const percent = (part) => (part > 0 && part < 0.005 ? "<1%" : `${number(100 * part, 0)}%`);
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** Makes a sentence of a message from the server, in the pages' own words. */
export const sentence = (text) =>
  reworded(text)
    .replace(/^(?!dibs )./, capital)
    .replace(/(?<![.…?])$/, ".");
/** Makes a sentence of the part of a hint from the server that needs no terminal. It may be empty. */
export const advice = (hint) => (withoutCommands(hint) ? sentence(withoutCommands(hint)) : "");

export function problem(error) {
  if (error instanceof UnknownOutcome) return sentence(error.message);
  if (!error.status) return "The server does not answer.";
  return `${sentence(error.message)} ${advice(error.hint ?? "")}`.trim();
}

/** Splits a duration into the units from its largest down, as in `[[2, "h"], [0, "m"], [5, "s"]]`. */
function durationParts(ms) {
  const whole = (size, most) => Math.floor(ms / size) % most;
  const counts = { d: whole(DAY, Infinity), h: whole(HOUR, 24), m: whole(MINUTE, 60), s: (ms % MINUTE) / 1000 };
  const parts = Object.entries(counts).map(([unit, count]) => [count, unit]);
  return parts.slice(parts.findIndex(([count]) => count));
}

const joined = (parts) => parts.flatMap(([count, unit]) => (count ? count + unit : [])).join(" ") || "0s";

/** Formats a duration with all of its units, as in `1d 2h 30m`, for where a rounded one would mislead. */
export const exactDuration = (ms) => joined(durationParts(Math.round(ms)));

/** Formats a duration with its two largest units. */
export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))}ms`;
  return joined(durationParts(Math.round(ms / 1000) * 1000).slice(0, 2));
}

export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${number(bytes / 1024 ** power, 1)}\u00a0${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

const AMOUNTS = {
  gpu: (value) => plural(value, "GPU"),
  gpu_mem: (value) => `${size(value)} of GPU memory`,
  cpu: (value) => plural(value, "CPU"),
  all_cpu: () => "all CPUs",
  mem: size,
  mem_peak: (value) => `${size(value)} at peak`,
  disk: (value) => `${size(value)} of disk`,
};

/** Whether an amount of a named resource is written as a size. The server's `is_shown_as_size` agrees. */
export const isNamedSize = (value) => value >= 1e9 || value % 2 ** 20 === 0;

const named = (name, value) => (isNamedSize(value) ? `${size(value)} of ${name}` : `${value} ${name}`);

export function amounts(values, upTo = {}) {
  const names = [...new Set([...Object.keys(AMOUNTS), ...Object.keys(values)])].filter(
    (name) => values[name] > 0,
  );
  const words = (name, value) => (Object.hasOwn(AMOUNTS, name) ? AMOUNTS[name](value) : named(name, value));
  const one = (name) =>
    words(name, values[name]) + (Object.hasOwn(upTo, name) ? ` (up to ${words(name, upTo[name])})` : "");
  return names.map(one).join(", ");
}

/** Describes why a job, an attempt or a group of tasks failed. */
export function cause({ reason, exit_code }) {
  if (reason === "signal") return `signal ${exit_code - 128}`;
  return reason === "exit" ? `exit ${exit_code}` : reason;
}

/** Formats a command as for a shell. The API sends a byte that is not UTF-8 as NUL and two hex digits. */
export const command = (words) =>
  words
    .map((word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`))
    .join(" ")
    .replaceAll("\0", "\\x");
