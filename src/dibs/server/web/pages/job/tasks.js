// The tasks of an array: how far they are, every cause of failure, and a list of them.

import { h } from "../dom.js";
import { taskCount } from "../jobactions.js";
import { stateChoice } from "../jobs.js";
import { reworded } from "../messages.js";
import { badge, jobBadge, jobLink, progress, ranFor, section, statesOf, table } from "../parts.js";
import { cause, number, plural } from "../words.js";
import { links } from "./summary.js";

const LINKED = 8;

const columns = (withItems) => [
  ["Task", (task) => jobLink(task.id), "tight"],
  ["State", (task) => jobBadge(task)],
  withItems && ["Item", (task) => task.item, "wide"],
  [
    "Where, or why not",
    (task) => (task.why && reworded(task.why)) ?? (task.state === "failed" ? cause(task) : task.worker),
    "muted",
  ],
  ["Ran for", ranFor, "figure"],
];

function failures(job) {
  const item = (group) =>
    h(
      "li",
      { key: cause(group) },
      h("strong", {}, `${plural(group.count, "task")} failed with ${cause(group)}: `),
      links(group.indices.slice(0, LINKED).map((index) => `${job.id}.${index}`)),
      group.count > LINKED && ", …",
      group.detail && h("small", {}, `${job.id}.${group.indices[0]}: ${reworded(group.detail)}`),
    );
  const others = job.failures.reduce((left, group) => left - group.count, job.tasks.failed);
  const rest = others > 0 && h("li", {}, `${plural(others, "task")} failed with rarer causes.`);
  return (
    job.failures.length > 0 &&
    h("ul.failures", { "aria-label": "Causes of failure" }, job.failures.map(item), rest)
  );
}

export function arrayProgress(job) {
  const key = h(
    "p.counts",
    {},
    statesOf(job.tasks).map((state) => h("span", {}, badge(state), ` ${number(job.tasks[state])}`)),
  );
  return section(
    plural(taskCount(job), "task"),
    h("div.card.padded", {}, progress(job.tasks), key, failures(job)),
  );
}

export function taskList({ jobs, next }, state, paging) {
  const choice = stateChoice([["", "Any state"]], state, (state) => paging.filter({ state }));
  const withItems = jobs[0]?.item && jobs[0].item !== String(jobs[0].index);
  return [
    h("div.heading.minor", {}, h("p.muted", {}, "Open a task to see its attempts and output."), choice),
    jobs.length
      ? table("Tasks", columns(withItems), jobs, (task) => task.id)
      : h("p.muted", {}, "No tasks are in that state."),
    paging.buttons(next),
  ];
}
