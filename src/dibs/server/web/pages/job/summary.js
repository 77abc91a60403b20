// The top of a job's page: why the job waits, any trouble that it is in, and its facts.

import { h } from "../dom.js";
import { reworded } from "../messages.js";
import { facts, jobLink, userName } from "../parts.js";
import {
  advice,
  amounts,
  capital,
  cause,
  command,
  duration,
  exactly,
  plural,
  sentence,
  size,
  when,
} from "../words.js";

export const links = (ids) => ids.map((id, place) => [place > 0 && ", ", jobLink(id)]);
/** Describes how a job, an attempt or a group of tasks has ended. */
export const outcome = (one) =>
  [cause(one) ?? "succeeded", one.detail && reworded(one.detail)].filter(Boolean).join(": ");

export function whyItWaits(why, job) {
  const task = why.paused ? "a task" : "the next task";
  const subject = job.array && job.started_at ? task : "it";
  const verb = why.paused ? "resume" : "start";
  const unknown = `It is not known when ${subject} will ${verb}.`;
  const start = why.estimated_start ? `Expected to ${verb} by ${when(why.estimated_start)}.` : unknown;
  return h(
    "section.callout",
    { key: "why" },
    h("h2", {}, `Why ${subject} ${why.paused ? "is paused" : "waits"}`),
    h("p", {}, h("strong", {}, start)),
    why.reasons.map((reason) => h("p", {}, reworded(reason))),
    why.hints.map(advice).map((hint) => hint && h("p.muted", {}, hint)),
  );
}

/** Warns if a running job's worker is offline, or its output cannot be stored. */
export const trouble = (job) =>
  job.tasks.running > 0 &&
  job.why &&
  !job.pause &&
  h("p.callout", { key: "trouble", role: "status" }, h("strong", {}, sentence(job.why)));

function used({ cpu, peak_mem }) {
  const parts = [cpu !== null && `${plural(cpu, "CPU")} on average`, peak_mem && `${size(peak_mem)} at most`];
  return parts.filter(Boolean).join(", ");
}

export function summary(job) {
  const after = [...job.after, ...job.after_any, ...job.after_each, ...job.after_failure];
  const last = job.array ? null : job.attempts.at(-1);
  const traits = [
    job.kind,
    job.service && "service",
    job.pausable ? "pausable" : job.preemptible && "preemptible",
    job.charge && `counts ${Math.round(job.charge * 100)}% in fair share`,
    job.each_worker && "on each worker",
    job.nodes > 1 && `on ${job.nodes} workers at once`,
  ];
  const pairs = {
    User: userName(job.user),
    Needs: amounts(job.needs, job.needs_up_to),
    Used: job.ended_at && job.used && used(job.used),
    Kind: traits.filter(Boolean).join(", "),
    Recurs: job.cron && `${job.cron} (${job.timezone})`,
    Image: job.image,
    "Prepares with": job.prepare,
    "Prepare step needs": amounts(job.prepare_needs),
    Requires: job.require.join("; "),
    "Time limit": job.time_s ? duration(1000 * job.time_s) : "none",
    Priority: job.priority,
    Submitted: exactly(job.submitted_at),
    Started: exactly(job.started_at),
    "Paused at": exactly(job.pause?.since),
    "Time paused": last?.paused_s > 0 && duration(1000 * last.paused_s),
    "Cannot be paused": last?.pause_failure && sentence(last.pause_failure),
    Ended: exactly(job.ended_at),
    "Must yield at": exactly(job.yield_at),
    Inside: (job.lease && `lease ${job.lease}`) || (job.booking && `booking ${job.booking}`),
    Build: job.build && h("a", { href: `#/jobs?${new URLSearchParams({ build: job.build })}` }, job.build),
    After: links(after),
    "Same run as": job.same_as && jobLink(job.same_as),
    "Task of": job.id.includes(".") && jobLink(job.id.split(".")[0]),
    Webhook:
      job.webhook && [job.webhook.host, job.webhook.state, job.webhook.detail].filter(Boolean).join(", "),
    Notes: job.marks.map((mark) => h("div", {}, `${capital(reworded(mark.text))} (${exactly(mark.at)})`)),
    Failure: job.state === "failed" && !job.array && outcome(job),
  };
  const prompt = h("span.muted", {}, `${job.private_folder ? "(a private folder)" : job.cwd} $ `);
  const line = job.command.length > 0 && h("pre.command", {}, prompt, command(job.command));
  return h("div.card.padded", { key: "summary" }, facts(pairs), line);
}
