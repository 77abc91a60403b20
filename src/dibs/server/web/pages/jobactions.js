// Cancels, retries, holds and pauses jobs: one from its buttons, or all that are selected in the list.

import { act, actionButton, confirmThen } from "./actions.js";
import { get, post } from "./api.js";
import { toast } from "./parts.js";
import { number, plural, problem, sentence } from "./words.js";

/** The changes by their routes. A list that shows only one of the `states` changes only those tasks. */
const CHANGES = {
  retry: {
    verb: "Retry",
    done: "retried",
    states: ["failed", "cancelled"],
    effect: () => "They go back in the queue, with any jobs that failed for want of them.",
  },
  hold: {
    verb: "Hold",
    done: "held",
    states: ["waiting", "queued"],
    effect: (running) =>
      `They do not start until they are released.${running ? " What is running goes on." : ""}`,
  },
  unhold: { verb: "Release", done: "released", states: ["waiting"], effect: () => "They may then start." },
  pause: {
    verb: "Pause",
    done: "paused",
    states: [],
    effect: () => "They give back their CPUs and GPUs until they are resumed, and lose nothing.",
  },
  resume: {
    verb: "Resume",
    done: "resumed",
    states: [],
    effect: () => "They go on as soon as their CPUs and GPUs are free.",
  },
  cancel: {
    verb: "Cancel",
    done: "cancelled",
    states: ["waiting", "queued"],
    effect: (running) =>
      `${running ? `That stops ${plural(running, "running task")}. ` : ""}They can be retried.`,
  },
};

export const taskCount = (job) => Object.values(job.tasks).reduce((sum, count) => sum + count);
export const isLive = (job) => !["succeeded", "failed", "cancelled"].includes(job.state);
const noun = (job) => (job.id.includes(".") ? "task" : "job");

/** Sends a change, and words what the server says that it did. `what` names all of the ids. */
async function send(route, ids, states, what) {
  const { verb, done } = CHANGES[route];
  const { count, notes = [] } = await post(`/jobs/${route}`, { ids, states });
  const report = (text) => [text, ...notes.map(sentence)].join(" ");
  if (route === "retry") return report(`Queued ${plural(count, "task")} again.`);
  if (count >= ids.length) return report(sentence(`${done} ${what}`));
  if (ids.length > 1)
    return report(`${sentence(`${done} ${number(count)} of ${number(ids.length)}`)} The rest had moved on.`);
  const job = await get(`/jobs/${ids[0]}`).catch(() => null);
  const state = job && !isLive(job) ? `ended (${job.state})` : "moved on";
  return sentence(`${what} had already ${state}, so there was nothing to ${verb.toLowerCase()}`);
}

/**
 * Finds out how many jobs and tasks a change would reach, asks, and then changes exactly those.
 * `afterwards` is called if the change was made.
 */
async function changeMany(route, ids, shownState, afterwards = () => {}) {
  const { verb, done, effect } = CHANGES[route];
  const states = CHANGES[route].states.filter((state) => state === shownState);
  const found = await post("/jobs/select", { purpose: route, ids, states }).catch((error) =>
    toast(problem(error)),
  );
  if (!found) return;
  const notes = found.notes.map(sentence);
  if (!found.tasks) return act(async () => [`Nothing here can be ${done}.`, ...notes].join(" "));
  const tasks = plural(found.tasks, [...states, "task"].join(" "));
  const jobs = found.jobs === 1 ? `job ${found.ids[0].split(".")[0]}` : plural(found.jobs, "job");
  const what =
    found.tasks === found.jobs && !found.ids.some((id) => id.includes(".")) ? jobs : `${tasks} of ${jobs}`;
  const text = [
    found.users.length > 1 && `They belong to ${found.users.join(", ")}.`,
    effect(found.running),
    found.jobs < ids.length && `${number(ids.length - found.jobs)} of the selected cannot be ${done}.`,
    ...notes,
  ];
  const change = async () => {
    const report = await send(route, found.ids, states, what);
    afterwards();
    return report;
  };
  const label = `${verb} ${what}`;
  await confirmThen(`${label}?`, text.filter(Boolean).join(" "), label, change, "Go back");
}

function changeOne(route, job, shownState) {
  if (taskCount(job) > 1) return changeMany(route, [job.id], shownState);
  const what = `${noun(job)} ${job.id}`;
  const change = () => send(route, [job.id], [], what);
  if (route !== "cancel") return act(change);
  const text = `${job.name} is stopped if it is running, and can be retried.`;
  return confirmThen(`Cancel ${what}?`, text, `Cancel the ${noun(job)}`, change);
}

/** Builds the buttons of one job or task. `shownState` is the state that its list is filtered by, if any. */
export function actions(job, me, shownState) {
  const offered = {
    retry: job.tasks.failed + job.tasks.cancelled > 0,
    unhold: job.why === "held" || (me.admin && job.why?.startsWith("held by")),
    pause: job.tasks.running > job.paused && job.nodes === 1,
    resume: Boolean(job.pause?.by),
    cancel: isLive(job),
  };
  const one = (route) =>
    actionButton(CHANGES[route].verb, `${CHANGES[route].verb} job ${job.id}`, () =>
      changeOne(route, job, shownState),
    );
  return me.owns(job.user) && Object.keys(offered).map((route) => offered[route] && one(route));
}

/** Builds the buttons that change all the jobs whose ids are in a set. */
export const selectionActions = (selected, shownState, afterwards) =>
  Object.entries(CHANGES).map(([route, { verb }]) =>
    actionButton(route === "cancel" ? "Cancel jobs" : verb, `${verb} jobs that are selected`, () =>
      changeMany(route, [...selected], shownState, afterwards),
    ),
  );
