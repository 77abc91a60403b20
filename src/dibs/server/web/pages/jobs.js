// The list of jobs, newest first, in which many can be selected and changed together.

import { act, guardingClicks } from "./actions.js";
import { get } from "./api.js";
import { h, update } from "./dom.js";
import { actions, selectionActions, taskCount } from "./jobactions.js";
import { reworded } from "./messages.js";
import { cursorPaging, searchBox } from "./paging.js";
import { jobBadge, button, empty, heading, jobLink, progress, ranFor, table, userName } from "./parts.js";
import { amounts, cause, exactly, number, plural, when } from "./words.js";

const PAGE = 50;
const MOST_IN_ANSWER = 500;
const MOST_SELECTED = 5000;
const STATES = ["waiting", "queued", "preparing", "running", "succeeded", "failed", "cancelled"];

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
  if (!job.array || !job.started_at) {
    if (job.why && job.state !== "running") return reworded(job.why);
    return job.state === "failed" ? cause(job) : job.worker;
  }
  const done = job.tasks.succeeded + job.tasks.failed + job.tasks.cancelled;
  const failed = job.tasks.failed > 0 && `, ${number(job.tasks.failed)} failed`;
  return h(
    "span.meter",
    {},
    h("span", {}, `${number(done)} of ${number(taskCount(job))}`, failed),
    progress(job.tasks),
  );
}

/** Builds the cell with the name. On a phone it also has the id and the user, which have no columns there. */
const nameCell = (job) => [
  jobLink(job.id, job.name),
  h("small.narrow", {}, `${job.id} `, userName(job.user)),
  job.tasks.running > 0 && job.why && h("small.warning", {}, reworded(job.why)),
];

/** Finds the newest jobs that match. That may take several requests, since each looks at a range of ids. */
async function find({ search, user, state, build }, cursor, most, signal) {
  const filters = { order: "newest", search, user, build, any_case: true, all: state !== "live" };
  // An array has failed as soon as one task has, but has succeeded only once they all have.
  if (state !== "live") filters[state === "succeeded" ? "state" : "task_state"] = state;
  const jobs = [];
  const builds = [];
  let next = cursor;
  do {
    const limit = Math.min(MOST_IN_ANSWER, most - jobs.length);
    const page = await get("/jobs", { ...filters, cursor: next, limit });
    jobs.push(...page.jobs);
    builds.push(...page.builds);
    next = page.next;
  } while (next && jobs.length < most && !signal.aborted);
  return { jobs, builds };
}

/** Finds the task that a search such as `210.7` names, if it also matches the other filters. */
async function findTask({ search, user, state, cursor }) {
  if (cursor || !/^\d+\.\d+$/.test(search)) return [];
  try {
    const task = await get(`/jobs/${search}`);
    const inState = !state || state === task.state || (state === "live" && !task.ended_at);
    return inState && (!user || user.toLowerCase() === task.user.toLowerCase()) ? [task] : [];
  } catch (error) {
    if (error.status === 404 || error.status === 400) return [];
    throw error;
  }
}

export function jobsPage({ query, change, me, signal }) {
  const list = h("div.selectable");
  const paging = cursorPaging(query, change, "Newer", "Older");
  const selected = new Set();
  let shown = { jobs: [], builds: [], next: null };
  let lastTicked = null;

  const redraw = () => guardingClicks(() => draw(shown));
  const ownIds = (jobs) => jobs.filter((job) => me.owns(job.user)).map((job) => job.id);

  function select(ids, wanted) {
    for (const id of ids) selected[wanted && selected.size < MOST_SELECTED ? "add" : "delete"](id);
    redraw();
  }

  const selectNone = () => select([...selected], false);

  function filter(changes) {
    selectNone();
    return paging.filter(changes);
  }

  async function selectAllMatches() {
    const filters = { ...query, user: query.user || (me.admin ? "" : me.user) };
    const before = JSON.stringify(query);
    const ids = ownIds((await find(filters, "", MOST_SELECTED + 1, signal)).jobs);
    if (JSON.stringify(query) !== before) return "";
    selected.clear();
    select(ids, true);
    return `Selected ${ids.length > MOST_SELECTED ? "only the newest " : ""}${plural(selected.size, "job")}.`;
  }

  function checkbox({ id, user }) {
    const onclick = ({ shiftKey, target }) => {
      const ids = ownIds(shown.jobs);
      const ends = [ids.indexOf(id), ids.indexOf(shiftKey && ids.includes(lastTicked) ? lastTicked : id)];
      lastTicked = id;
      select(ids.slice(Math.min(...ends), Math.max(...ends) + 1), target.checked);
    };
    const attributes = {
      type: "checkbox",
      "aria-label": `Select job ${id}`,
      checked: selected.has(id),
      onclick,
    };
    return me.owns(user) && h("label", {}, h("input", attributes));
  }

  function pageCheckbox(ids) {
    const count = ids.filter((id) => selected.has(id)).length;
    const input = h("input", {
      type: "checkbox",
      checked: count === ids.length,
      indeterminate: count > 0 && count < ids.length,
      onclick: ({ target }) => select(ids, target.checked),
    });
    return h("label", {}, input, h("span.unseen", {}, "Select all on this page"));
  }

  const columns = (ids) => [
    ids.length > 0 && [pageCheckbox(ids), checkbox, "tick"],
    ["Id", (job) => jobLink(job.id), "wide tight"],
    ["Name", nameCell, "name"],
    ["User", (job) => userName(job.user), "wide"],
    ["State", (job) => jobBadge(job)],
    ["Where, or why not", whereOrWhy, "wide muted"],
    ["Needs", (job) => amounts(job.needs, job.needs_up_to), "wide muted"],
    [
      "Submitted",
      (job) => h("time", { title: exactly(job.submitted_at) }, when(job.submitted_at)),
      "wide muted tight",
    ],
    ["Ran for", ranFor, "wide figure"],
    [h("span.unseen", {}, "Actions"), (job) => actions(job, me, query.state), "buttons"],
  ];

  const selectionBar = (morePages) =>
    h(
      "div.card.selection",
      { key: "selection", role: "group", "aria-label": "Selected jobs" },
      h("strong", { role: "status" }, `${number(selected.size)} selected`),
      morePages &&
        button("Select all that match", () => act(selectAllMatches), { key: "all", class: "quiet" }),
      button("Clear", selectNone, { key: "clear", class: "quiet" }),
      h("div.tools", {}, selectionActions(selected, query.state, selectNone)),
    );

  const buildBar = (key, text, label, changes) =>
    h(
      "p.muted",
      { key },
      text,
      " ",
      button(label, () => filter({ build: "", ...changes }), { class: "quiet" }),
    );

  /** Loads one job more than a page, to know whether there is a next page. */
  async function load() {
    const [task, { jobs, builds }] = await Promise.all([findTask(query), find(query, query.cursor, PAGE + 1, signal)]);
    return { jobs: [...task, ...jobs.slice(0, PAGE)], builds, next: jobs.length > PAGE && jobs[PAGE - 1].id };
  }

  function draw({ jobs, builds, next }) {
    shown = { jobs, builds, next };
    const none =
      query.search || query.user || query.state || query.build || query.cursor
        ? empty("No jobs match", "Try another name, user or state.")
        : empty("No jobs yet", "Submit one, and it appears here at once.", "dibs submit python train.py");
    update(
      list,
      selected.size > 0 && selectionBar(next || query.cursor),
      query.build && buildBar("build", `The actions of build ${query.build}`, "Show other jobs", {}),
      builds.map(({ id, user, actions, running }) =>
        buildBar(
          `${user}/${id}`,
          [userName(user), ` has a build with ${plural(actions, "action")} (${number(running)} running)`],
          "Show its actions",
          { build: id, state: "live" },
        ),
      ),
      jobs.length ? table("Jobs", columns(ownIds(jobs)), jobs, (job) => job.id) : !builds.length && none,
      paging.buttons(next),
    );
  }

  const states = [
    ["", "Any state"],
    ["live", "not ended"],
  ];
  const tools = [
    searchBox("Search by name or id", query.search, (search) => filter({ search })),
    searchBox("User", query.user, (user) => filter({ user })),
    stateChoice(states, query.state, (state) => filter({ state })),
  ];
  return { title: "Jobs", root: h("div", {}, heading("Jobs", tools), list), load, draw };
}
