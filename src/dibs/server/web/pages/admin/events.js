// The page of events: who changed what, newest first.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { cursorPaging, searchField } from "../paging.js";
import { empty, field, heading, jobLink, table, userName } from "../parts.js";
import { periodFields, periodOf } from "../usage/period.js";
import { exactly } from "../words.js";

const PAGE = 50;
const KINDS = new Map([
  ["", "Anything"],
  ["job", "Jobs"],
  ["lease", "Leases"],
  ["booking", "Bookings"],
  ["downtime", "Downtime"],
  ["worker", "Workers"],
  ["gpu", "GPUs"],
  ["quota", "Quotas"],
  ["group", "Groups"],
  ["user", "Users"],
  ["token", "Tokens"],
  ["peer", "Peers"],
  ["notify", "Notifications"],
  ["config", "Settings"],
  ["server", "The server"],
  ["site", "Old jobs and logs"],
]);

const actor = ({ by }) => (by === null ? h("span.muted", {}, "dibs itself") : userName(by));
const subject = ({ action, subject }) =>
  action.startsWith("job.") && action !== "job.prune" ? jobLink(subject) : subject;
/** Puts the times that the server wrote into a detail in the reader's zone, as all other times are. */
const localTimes = (text) => text?.replace(/(?<=\b(?:from|to|until|time) )\d{4}-\d\d-\d\dT[\d:.]+Z/g, local);
const local = (time) => (Date.parse(time) ? exactly(time) : time);
const detail = (event) => [localTimes(event.detail), event.reason && h("small", {}, `Reason: ${event.reason}`)];
const time = ({ at }) => h("time", { datetime: at }, exactly(at));
const action = (event) => h("code", {}, event.action);
// A phone has space for one column, which holds all that the others do.
const whole = (event) => [
  h("div", {}, actor(event), " ", action(event), " ", subject(event)),
  h("div", {}, detail(event)),
  h("small", {}, time(event), event.owner && event.owner !== event.by && ` · owner ${event.owner}`),
];
const COLUMNS = [
  ["Event", whole, "narrow"],
  ["Time", time, "wide muted tight"],
  ["By", actor, "wide name"],
  ["Action", action, "wide tight"],
  ["Subject", subject, "wide name"],
  ["Owner", (event) => event.owner, "wide name muted"],
  ["Detail", detail, "wide detail"],
];

export function eventsPage({ query, change, me, signal }) {
  const list = h("div");
  const paging = cursorPaging(query, change, "Newer", "Older");
  const text = (label, example, name) =>
    searchField(label, example, query[name], (value) => paging.filter({ [name]: value }));
  const kinds = new Map([...KINDS, [query.action ?? "", KINDS.get(query.action ?? "") ?? query.action]]);
  const kind = h(
    "select",
    { onchange: () => paging.filter({ action: kind.value }) },
    [...kinds].map(([value, title]) => h("option", { value, selected: value === query.action }, title)),
  );
  const filters = h(
    "div.filters",
    {},
    periodFields(query, "all", paging.filter),
    field("About", kind),
    text("Subject", "Id or name", "subject"),
    text("Done by", "Whole name", "by"),
    me.admin && text("Done by or to", "Whole name", "user"),
  );

  /** Loads a page of events. That may take several requests, since each searches a limited range. */
  async function load() {
    const { fault, bounds } = periodOf(query, "all");
    const { action, subject, by } = query;
    const wanted = { ...bounds, action, subject, by, user: me.admin && query.user, order: "newest" };
    const events = [];
    let next = query.cursor;
    if (fault) return { fault };
    do {
      const page = await get("/events", { ...wanted, cursor: next, limit: PAGE - events.length });
      events.push(...page.events);
      next = page.next;
    } while (next && events.length < PAGE && !signal.aborted);
    return { events, next };
  }

  function draw({ fault, events, next }) {
    if (fault) return update(list, empty("Choose another period", fault));
    const none = query.cursor
      ? empty("No older events", "Go back to the newer ones.")
      : empty("No events match", "Try another period or name. A name must be whole, and in the right case.");
    update(
      list,
      events.length ? table("Events", COLUMNS, events, (event) => event.cursor) : none,
      paging.buttons(next),
    );
  }

  const note = me.admin
    ? "Who changed what on this site."
    : "What you did, and what was done to your jobs, leases, bookings, quota and tokens.";
  const root = h("div.events", {}, heading("Events"), h("p", {}, note), filters, list);
  return { title: "Events", root, load, draw };
}
