// The figures above the timeline, and the list of jobs that are next in the queue.

import { h } from "../dom.js";
import { gauge, jobLink, userName } from "../parts.js";
import { amounts, number, plural, when } from "../words.js";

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
  const own = heads.find((one) => one.user === me.user);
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
    own && figure("Your turn", own.estimated_start ? `by ${when(own.estimated_start)}` : "not known yet"),
  ];
}

function queueEntry(one, me) {
  const name = one.kind === "job" ? jobLink(one.id, one.name) : (one.name ?? `Lease ${one.id}`);
  return h(
    one.user === me.user ? "li.own" : "li",
    { key: one.id },
    h("div", {}, h("strong", {}, name), userName(one.user)),
    h("small", {}, (one.tasks > 1 ? `${plural(one.tasks, "task")} × ` : "") + amounts(one.needs)),
    h(
      "small",
      {},
      one.estimated_start ? [h("b", {}, `Starts by ${when(one.estimated_start)}`), " · "] : "",
      one.why,
    ),
  );
}

export function nextInLine({ heads, queued }, me) {
  const none = queued
    ? "Every waiting job is held, or waits for another job, a booking, its files or its --max-running."
    : "Nothing is waiting.";
  return [
    h("h2", {}, "Next in line"),
    heads.length
      ? h(
          "ol",
          {},
          heads.map((one) => queueEntry(one, me)),
        )
      : h("p.muted", {}, none),
  ];
}
