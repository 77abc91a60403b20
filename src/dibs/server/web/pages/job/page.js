// The page of one job or task: why it waits, its progress, its attempts and its output.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { actions, isLive, taskCount } from "../jobactions.js";
import { stateChoice } from "../jobs.js";
import { logView } from "./log.js";
import { badge, cursorPaging, facts, jobLink, progress, ranFor, section, table, userName } from "../parts.js";
import { amounts, capital, cause, command, duration, exactly, number, plural, size, when } from "../words.js";

const TASKS = 20;
const links = (ids) => ids.map((id, place) => [place > 0 && ", ", jobLink(id)]);

const ATTEMPT_COLUMNS = [
  ["Attempt", (one) => one.number, "tight"],
  ["Worker", (one) => one.worker + (one.devices.length ? `, GPU ${one.devices.join(", ")}` : "")],
  ["Started", (one) => exactly(one.started_at), "wide muted"],
  [
    "Result",
    (one) => (one.ended_at ? [cause(one) ?? "succeeded", one.detail && `: ${one.detail}`] : "running"),
  ],
  ["Peak memory", (one) => one.peak_mem && size(one.peak_mem), "wide figure"],
  ["Ran for", ranFor, "figure"],
];
const taskColumns = (withItems) => [
  ["Task", (task) => jobLink(task.id), "tight"],
  ["State", (task) => badge(task.state)],
  withItems && ["Item", (task) => task.item, "wide"],
  ["Where, or why not", (task) => task.why ?? (task.state === "failed" ? cause(task) : task.worker), "muted"],
  ["Ran for", ranFor, "figure"],
];

function whyItWaits(why) {
  const start = why.estimated_start ? `Expected to start by ${when(why.estimated_start)}.` : "";
  return h(
    "section.callout",
    { key: "why" },
    h("h2", {}, "Why it waits"),
    start && h("p", {}, h("strong", {}, start)),
    why.reasons.map((reason) => h("p", {}, reason)),
    why.hints.map((hint) => h("p.muted", {}, hint)),
  );
}

function summary(job) {
  const after = [...job.after, ...job.after_any, ...job.after_each, ...job.after_failure];
  const traits = [
    job.kind,
    job.service && "service",
    job.preemptible && "preemptible",
    job.each_worker && "on each worker",
    job.nodes > 1 && `on ${job.nodes} workers at once`,
  ];
  const pairs = {
    User: userName(job.user),
    Needs: amounts(job.needs, job.needs_up_to),
    Kind: traits.filter(Boolean).join(", "),
    Recurs: job.cron && `${job.cron} (${job.timezone})`,
    Image: job.image,
    "Prepares with": job.prepare,
    Requires: job.require.join("; "),
    "Time limit": job.time_s ? duration(1000 * job.time_s) : "none",
    Priority: job.priority,
    Submitted: exactly(job.submitted_at),
    Started: exactly(job.started_at),
    Ended: exactly(job.ended_at),
    "Must yield at": exactly(job.yield_at),
    Inside: (job.lease && `lease ${job.lease}`) || (job.booking && `booking ${job.booking}`),
    After: links(after),
    "Same run as": job.same_as && jobLink(job.same_as),
    "Task of": job.id.includes(".") && jobLink(job.id.split(".")[0]),
    Webhook:
      job.webhook && [job.webhook.host, job.webhook.state, job.webhook.detail].filter(Boolean).join(", "),
    Notes: job.marks.map((mark) => h("div", {}, `${capital(mark.text)} (${exactly(mark.at)})`)),
    Failure: job.state === "failed" && [cause(job), job.detail].filter(Boolean).join(": "),
  };
  const prompt = h("span.muted", {}, `${job.private_folder ? "(a private folder)" : job.cwd} $ `);
  const line = job.command.length > 0 && h("pre.command", {}, prompt, command(job.command));
  return h("div.card.padded", { key: "summary" }, facts(pairs), line);
}

function arrayProgress(job) {
  const counts = Object.entries(job.tasks).filter(([, count]) => count);
  const failures = job.failures.map((group) =>
    h(
      "p",
      {},
      `${plural(group.count, "task")} failed with ${cause(group)}: `,
      links(group.indices.slice(0, 8).map((index) => `${job.id}.${index}`)),
      group.count > 8 && ", …",
    ),
  );
  const key = h(
    "p.counts",
    {},
    counts.map(([state, count]) => h("span", {}, badge(state), ` ${number(count)}`)),
  );
  return section(
    plural(taskCount(job), "task"),
    h("div.card.padded", {}, progress(job.tasks), key, failures),
  );
}

export function jobPage({ id, query, change, me, signal }) {
  const [top, below, output] = [h("div"), h("div"), h("div")];
  const path = `/jobs/${encodeURIComponent(id)}`;
  const paging = cursorPaging(query, change, "Previous", "Next");
  let log = null;
  let endedAt = null;

  async function load() {
    const job = await get(path);
    const [why, tasks] = await Promise.all([
      job.tasks.queued + job.tasks.waiting + job.tasks.preparing > 0 && get(`${path}/why`),
      job.array && get(`${path}/tasks`, { state: query.state, cursor: query.cursor, limit: TASKS }),
    ]);
    return { job, why, tasks };
  }

  function taskList({ jobs, next }) {
    const choice = stateChoice([["", "Any state"]], query.state, (state) => paging.filter({ state }));
    return [
      h("div.heading.minor", {}, h("p.muted", {}, "Open a task to see its attempts and output."), choice),
      jobs.length
        ? table(
            "Tasks",
            taskColumns(jobs[0].item !== String(jobs[0].index) && jobs[0].item),
            jobs,
            (task) => task.id,
          )
        : h("p.muted", {}, "No tasks are in that state."),
      paging.buttons(next),
    ];
  }

  function draw({ job, why, tasks }) {
    const title = h("h1", {}, h("span.muted", {}, `${job.id} `), job.name, " ", badge(job.state));
    update(
      top,
      h("div.heading", {}, title, h("div.tools", {}, actions(job, me))),
      why && whyItWaits(why),
      summary(job),
    );
    const attempts =
      job.attempts.length > 0 &&
      section(
        "Attempts",
        table("Attempts", ATTEMPT_COLUMNS, job.attempts, (one) => one.number),
      );
    update(below, tasks ? [arrayProgress(job), taskList(tasks)] : attempts);
    if (!me.owns(job.user)) {
      update(output, h("p.muted.private", {}, `Only ${job.user} and admins can see its command and output.`));
    } else if (!job.array && (job.attempts.length || job.state === "preparing")) {
      if (!log) {
        log = logView(`${path}/logs`, signal);
        output.append(log.root);
      }
      if (isLive(job) || job.ended_at !== endedAt) log.resume();
      endedAt = job.ended_at;
    }
  }

  return { title: `Job ${id}`, root: h("div", {}, top, below, output), load, draw };
}
