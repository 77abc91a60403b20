// The usage page: who used how much in a period, and where each user stands now.

import { act, actionButton } from "../actions.js";
import { get } from "../api.js";
import { h, update } from "../dom.js";
import { searchField } from "../paging.js";
import { empty, field, heading } from "../parts.js";
import { number, percent } from "../words.js";
import { chart, hours, legend, MEASURES, ranked, total } from "./chart.js";
import { periodFields, periodOf } from "./period.js";
import { shares } from "./shares.js";

const USUAL_PERIOD = "this-month";
const FIRST_PAGES = { users: 0, groups: 0, shares: 0 };

function totals(rows, measure) {
  const [gpu, idle, cpu] = [...MEASURES.values()].map((one) => total(rows, one.field));
  const { title, field } = MEASURES.get(measure);
  const users = ranked(rows, field);
  const figure = (name, value, note) =>
    h("div.card", { key: name }, h("dt", {}, name), h("dd", { title: value }, value), h("dd", {}, note));
  const usedBy = (field) => {
    const count = ranked(rows, field).length;
    return count === 1 ? "by 1 user" : `by ${number(count)} users`;
  };
  return h(
    "dl.totals",
    {},
    figure("GPU hours", hours(gpu), usedBy("gpu_hours")),
    figure("Idle GPU hours", hours(idle), `${percent(gpu && idle / gpu)} of the GPU hours`),
    figure("CPU hours", hours(cpu), usedBy("cpu_hours")),
    figure(
      `Most ${title.replace("Idle", "idle")}`,
      users[0]?.name ?? "Nobody",
      users.length > 0 && `${percent(users[0][field] / total(rows, field))} of them`,
    ),
  );
}

async function download(by, { bounds, from, to }) {
  const name = `usage-by-${by}${from && `-from-${from}`}${to && `-to-${to}`}.csv`;
  const { csv } = await get("/usage/report", { ...bounds, by, csv: true });
  const href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
  return `Downloaded ${name}.`;
}

export function usagePage(place) {
  const { query, change } = place;
  const filter = (changes) => change({ ...changes, ...FIRST_PAGES });
  const measures = h(
    "select",
    { onchange: () => filter({ measure: measures.value }) },
    [...MEASURES].map(([value, { title }]) =>
      h("option", { value, selected: value === query.measure }, title),
    ),
  );
  const filters = h(
    "div.filters",
    {},
    periodFields(query, USUAL_PERIOD, filter),
    field("Show", measures),
    searchField("Find", "User or group", query.search, (search) => filter({ search })),
  );
  const body = h("div");

  async function load() {
    const period = periodOf(query, USUAL_PERIOD);
    const report = (by) => !period.fault && get("/usage/report", { ...period.bounds, by });
    const [users, byUser, byGroup] = await Promise.all([get("/usage"), report("user"), report("group")]);
    return { period, users, byUser, byGroup };
  }

  function card(report, measure, period) {
    const { by, rows } = report;
    const save = () => act(() => download(by, period));
    const ungrouped = by === "group" && rows.length > 0 && rows.every((row) => row.name === null);
    return h(
      "section.card",
      { key: by, "aria-label": `By ${by}` },
      h(
        "div.heading",
        {},
        h("h3", {}, `By ${by}`),
        actionButton("Download CSV", `Download CSV by ${by}`, save),
      ),
      ungrouped
        ? h("p.nothing", {}, "No work in this period counted against a group.")
        : chart(report, measure, place),
    );
  }

  function hoursOf({ period, byUser, byGroup }) {
    // A site that has used no GPUs begins with its CPUs.
    const usual = byUser.rows.length && !total(byUser.rows, "gpu_hours") ? "cpu" : "gpu";
    const measure = MEASURES.has(query.measure) ? query.measure : usual;
    measures.value = measure;
    return h(
      "section",
      { key: "hours" },
      h("div.heading.minor", {}, h("h2", {}, period.words), measure !== "cpu" && legend()),
      totals(byUser.rows, measure),
      h("div.hours-charts", {}, card(byUser, measure, period), card(byGroup, measure, period)),
    );
  }

  function draw(answer) {
    const { fault } = answer.period;
    update(
      body,
      fault ? empty("Choose another period", fault) : hoursOf(answer),
      shares(answer.users, place),
    );
  }

  return { title: "Usage", root: h("div.usage", {}, heading("Usage"), filters, body), load, draw };
}
