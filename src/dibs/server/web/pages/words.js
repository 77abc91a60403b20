// Formats the API's values as short text, with times in the reader's own time zone.

import { UnknownOutcome } from "./api.js";
import { reworded, withoutCommands } from "./messages.js";

export const [MINUTE, HOUR, DAY] = [60_000, 3_600_000, 86_400_000];

export const dateFormat = (options) => new Intl.DateTimeFormat(undefined, options).format;
const time = dateFormat({ timeStyle: "short" });
const date = dateFormat({ weekday: "short", day: "numeric", month: "short" });
const exact = dateFormat({ dateStyle: "medium", timeStyle: "medium" });

export const clock = (moment) => time(new Date(moment));
export const day = (moment) => date(new Date(moment));
export const exactly = (moment) => moment && exact(new Date(moment));
export const when = (moment) => (day(moment) === day(Date.now()) ? "" : `${day(moment)}, `) + clock(moment);
export const between = (start, end) => `${when(start)} – ${day(start) === day(end) ? clock(end) : when(end)}`;
export const number = (value, digits = 2) =>
  value.toLocaleString(undefined, { maximumFractionDigits: digits });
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

/** Formats a duration with its two largest units, in a form that the API reads. */
export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))}ms`;
  const whole = Math.round(ms / 1000) * 1000;
  const units = [
    [DAY, Infinity, "d"],
    [HOUR, 24, "h"],
    [MINUTE, 60, "m"],
    [1000, 60, "s"],
  ];
  const parts = units.map(([size, most, unit]) => [Math.floor(whole / size) % most, unit]);
  const largest = parts.slice(parts.findIndex(([count]) => count)).slice(0, 2);
  return largest
    .filter(([count]) => count)
    .map((part) => part.join(""))
    .join(" ");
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

export function amounts(values, upTo = {}) {
  const names = [...new Set([...Object.keys(AMOUNTS), ...Object.keys(values)])].filter(
    (name) => values[name] > 0,
  );
  const words = (name, value) => (Object.hasOwn(AMOUNTS, name) ? AMOUNTS[name](value) : `${value} ${name}`);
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
