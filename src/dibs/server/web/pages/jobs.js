// The list of jobs, newest first.

import { act, actionButton, confirmThen } from "./actions.js";
import { get, post } from "./api.js";
import { h, update } from "./dom.js";
import {
  badge,
  cursorPaging,
  empty,
  heading,
  jobLink,
  progress,
  ranFor,
  searchBox,
  table,
  userName,
} from "./parts.js";
import { amounts, cause, exactly, number, plural, sentence, when } from "./words.js";

const PAGE = 50;
export const STATES = ["waiting", "queued", "preparing", "running", "succeeded", "failed", "cancelled"];
export const isLive = (job) => STATES.indexOf(job.state) < 4;
export const taskCount = (job) => Object.values(job.tasks).reduce((sum, count) => sum + count);

export function actions(job, me) {
  const ids = [job.id];
  const cancel = () =>
    confirmThen(
      `Cancel job ${job.id}?`,
      `${job.name} is stopped if it is running, and can be retried.`,
      "Cancel the job",
      () => post("/jobs/cancel", { ids }).then(() => `Cancelled job ${job.id}.`),
    );
  const retry = () =>
    act(async () => {
      const { count, notes = [] } = await post("/jobs/retry", { ids });
      return [`Queued ${plural(count, "task")} again.`, ...notes.map(sentence)].join(" ");
    });
  return (
    me.owns(job.user) && [
      job.tasks.failed + job.tasks.cancelled > 0 && actionButton("Retry", `Retry job ${job.id}`, retry),
      isLive(job) && actionButton("Cancel", `Cancel job ${job.id}`, cancel),
    ]
  );
}

export function stateChoice(first, value, onChoice) {
  const options = [...first, ...STATES.map((state) => [state, state])];
  return h(
    "select",
    { "aria-label": "State", onchange: ({ target }) => onChoice(target.value) },
    options.map(([state, text]) => h("option", { value: state, selected: state === (value ?? "") }, text)),
  );
}

function whereOrWhy(job) {
  const cancelled = job.marks.find((mark) => mark.kind === "cancel" && mark.binding)?.text;
  if (job.state === "cancelled" && cancelled) return cancelled;
  if (!job.array || !job.started_at) return job.why ?? (job.state === "failed" ? cause(job) : job.worker);
  const done = job.tasks.succeeded + job.tasks.failed + job.tasks.cancelled;
  return h(
    "span.meter",
    {},
    h("span", {}, `${number(done)} of ${number(taskCount(job))}`),
    progress(job.tasks),
  );
}

export function jobsPage({ query, change, me, signal }) {
  const list = h("div");
  const paging = cursorPaging(query, change, "Newer", "Older");
  const tools = [
    searchBox("Search by name or id", query.search, (search) => paging.filter({ search })),
    searchBox("User", query.user, (user) => paging.filter({ user })),
    stateChoice(
      [
        ["", "Any state"],
        ["live", "not ended"],
      ],
      query.state,
      (state) => paging.filter({ state }),
    ),
  ];
  const columns = [
    ["Id", (job) => jobLink(job.id), "tight"],
    ["Name", (job) => jobLink(job.id, job.name), "name"],
    ["User", (job) => userName(job.user), "wide"],
    ["State", (job) => badge(job.state)],
    ["Where, or why not", whereOrWhy, "wide muted"],
    ["Needs", (job) => amounts(job.needs, job.needs_up_to), "wide muted"],
    [
      "Submitted",
      (job) => h("time", { title: exactly(job.submitted_at) }, when(job.submitted_at)),
      "wide muted tight",
    ],
    ["Ran for", ranFor, "wide figure"],
    [h("span.unseen", {}, "Actions"), (job) => actions(job, me), "buttons"],
  ];

  /** Loads a page of jobs. That may take several requests, since each searches a limited range of ids. */
  async function load() {
    const live = query.state === "live";
    const filters = {
      order: "newest",
      search: query.search,
      user: query.user,
      all: !live,
      state: !live && query.state,
    };
    const jobs = [];
    let next = query.cursor;
    do {
      const page = await get("/jobs", { ...filters, cursor: next, limit: PAGE - jobs.length });
      jobs.push(...page.jobs);
      next = page.next;
    } while (next && jobs.length < PAGE && !signal.aborted);
    return { jobs, next };
  }

  function draw({ jobs, next }) {
    const none =
      query.search || query.user || query.state || query.cursor
        ? empty("No jobs match", "Try another name, user or state.")
        : empty(
            "No jobs yet",
            "Submit one, and it appears here at once.",
            "dibs submit --time 1h -- python train.py",
          );
    update(list, jobs.length ? table("Jobs", columns, jobs, (job) => job.id) : none, paging.buttons(next));
  }

  return { title: "Jobs", root: h("div", {}, heading("Jobs", tools), list), load, draw };
}
