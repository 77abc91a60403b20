// Small pieces that several pages share.

import { h } from "./dom.js";
import { now } from "./live.js";
import { duration, number } from "./words.js";

const HUES = [255, 155, 55, 325, 200, 100, 290, 5, 128, 228];
const hues = new Map();

/** Returns a user's hue, which stays the same unless another user has it and a different one is free. */
export function hue(user) {
  if (!hues.has(user)) {
    const own = [...user].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 7);
    const choices = HUES.map((_, step) => HUES[(own + step) % HUES.length]);
    const taken = new Set(hues.values());
    hues.set(user, choices.find((one) => !taken.has(one)) ?? choices[0]);
  }
  return hues.get(user);
}

export const userName = (user) => h("span.user-name", { vars: { hue: hue(user) } }, user);
export const badge = (state) => h("span.badge", { "data-state": state }, state);
/** Shows a job's state, or the phase of its pause if none of its tasks is running on. */
export const jobBadge = (job) =>
  badge(job.pause && job.paused === job.tasks.running ? job.pause.phase : job.state);
export const jobLink = (id, ...text) =>
  h("a", { href: `#/jobs/${encodeURIComponent(id)}` }, text.length ? text : id);
export const button = (text, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, text);
export const field = (label, input) => h("label.field", {}, h("span", {}, label), input);
export const heading = (title, ...tools) =>
  h("div.heading", {}, h("h1", {}, title), h("div.tools", {}, tools));
export const section = (title, ...body) => h("section", { key: title }, h("h2", {}, title), body);

/** Words how long an attempt, a task or a job has run, without its pauses. */
export function ranFor({ started_at, ended_at, array, attempts, paused_s }) {
  const pausedMs = 1000 * ((array ? 0 : (paused_s ?? attempts?.at(-1)?.paused_s)) ?? 0);
  const end = ended_at ? Date.parse(ended_at) : now();
  return started_at && duration(Math.max(0, end - Date.parse(started_at) - pausedMs));
}

export const empty = (title, text, example) =>
  h("div.empty", { key: "empty" }, h("h2", {}, title), h("p", {}, text), example && h("code", {}, example));

export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value && value.length !== 0);
  return h(
    "dl.facts",
    {},
    given.map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value))),
  );
}

export const gauge = (part, whole) =>
  h("span.gauge", { "aria-hidden": "true", vars: { part: whole ? Math.min(1, part / whole) : 0 } });

export const meter = (part, whole, text) => h("span.meter", {}, h("span", {}, text), gauge(part, whole));

/** Returns the states that some tasks are in, in the order in which a progress bar shows them. */
export const statesOf = (tasks) =>
  ["succeeded", "failed", "cancelled", "running", "preparing", "queued", "waiting"].filter((one) => tasks[one]);

export function progress(tasks) {
  const states = statesOf(tasks);
  const label = states.map((state) => `${number(tasks[state])} ${state}`).join(", ");
  const slices = states.map((state) =>
    h("i", { key: state, "data-state": state, vars: { n: tasks[state] } }),
  );
  return h("span.progress", { role: "img", "aria-label": label, title: label }, slices);
}

/** Builds a table. Columns are `[title, cell, classes]`, and those marked `wide` are hidden on a phone. */
export function table(label, columns, items, key) {
  const shown = columns.filter(Boolean);
  const head = shown.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const row = (item) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(item)));
  const body = items.map((item) => h("tr", { key: key(item) }, row(item)));
  const whole = h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div.card.scrolls", { key: label }, whole);
}

let toastTimer;

/** Shows a message at the foot of the window, for long enough to read it. */
export function toast(text) {
  const place = document.getElementById("toast");
  place.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (place.textContent = ""), 5000 + 60 * text.length);
}

export function dialog(title, ...body) {
  const box = h(
    "dialog",
    { "aria-labelledby": "dialog-title" },
    h("h2", { id: "dialog-title" }, title),
    body,
  );
  box.addEventListener("close", () => box.remove());
  document.body.append(box);
  box.showModal();
  return box;
}
