// The figures above the timeline, and the list of jobs that are next in the queue.

import { h } from "../dom.js";
import { reworded } from "../messages.js";
import { gauge, jobLink, userName } from "../parts.js";
import { amounts, number, plural } from "../words.js";
import { endText } from "./times.js";

const startOf = (one) => Date.parse(one.estimated_start) || Number.MAX_VALUE;
const byStart = (heads) => heads.toSorted((one, other) => startOf(one) - startOf(other));

function figure(label, value, note, bar) {
  return h(
    "div.stat",
    { key: label },
    h("span", {}, label),
    h("p", {}, h("strong", {}, value), note && ` ${note}`),
    bar,
  );
}

export function figures({ total, free, workers, running, queued, heads }, me) {
  const own = byStart(heads).find((one) => one.user === me.user);
  const freeCapacity = (name, label) =>
    total[name] > 0 &&
    figure(label, number(free[name]), `of ${number(total[name])}`, gauge(free[name], total[name]));
  const all = Object.values(workers).reduce((sum, count) => sum + count, 0);
  return [
    freeCapacity("gpu", "GPUs free"),
    freeCapacity("cpu", "CPUs free"),
    figure("Running", number(running), running === 1 ? "task" : "tasks"),
    figure("Waiting", number(queued), queued === 1 ? "task" : "tasks"),
    figure("Workers ready", number(workers.ready ?? 0), `of ${number(all)}`),
    own && figure("Your turn", own.estimated_start ? `by ${endText(startOf(own))}` : "unknown"),
  ];
}

function queueEntry(one, me) {
  const name = one.kind === "job" ? jobLink(one.id, one.name) : (one.name ?? "Lease");
  const start = one.estimated_start ? h("b", {}, `Starts by ${endText(startOf(one))}`) : "Start not known";
  return h(
    one.user === me.user ? "li.own" : "li",
    { key: one.id },
    h("div", {}, h("strong", { title: one.name }, name), h("small", {}, one.id), userName(one.user)),
    h("small", {}, (one.tasks > 1 ? `${plural(one.tasks, "task")} × ` : "") + amounts(one.needs)),
    h("small", {}, start, one.why && ` · ${reworded(one.why)}`),
  );
}

export function nextInLine({ heads, queued }, me) {
  const more = heads.reduce((left, one) => left - (one.kind === "job" ? one.tasks : 0), queued);
  const none = queued
    ? "Every waiting job is held, or waits for its time, another job, a booking or its files."
    : "Nothing is waiting.";
  const entries = byStart(heads).map((one) => queueEntry(one, me));
  const rest = plural(more, heads.length ? "more waiting task" : "waiting task");
  return [
    h("h2", {}, "Next in line"),
    heads.length ? h("ol", {}, entries) : h("p.muted", {}, none),
    more > 0 && h("p", {}, h("a", { href: "#/jobs" }, rest)),
  ];
}
