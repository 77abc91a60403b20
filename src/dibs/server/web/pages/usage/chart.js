// A bar chart of the hours of users or groups. It is a table, so a screen reader gets every figure.

import { h } from "../dom.js";
import { matches, pageOf } from "../paging.js";
import { userName } from "../parts.js";
import { percent } from "../words.js";

const PAGE = 12;
/** What a chart can show, by its name in the address: a title, and the field of a report's rows. */
export const MEASURES = new Map([
  ["gpu", { title: "GPU hours", field: "gpu_hours" }],
  ["idle", { title: "Idle GPU hours", field: "idle_gpu_hours" }],
  ["cpu", { title: "CPU hours", field: "cpu_hours" }],
]);
const tenths = new Intl.NumberFormat(undefined, { minimumFractionDigits: 1, maximumFractionDigits: 1 })
  .format;

// A little use must not be rounded to none.
export const hours = (value) => (value > 0 && value < 0.05 ? `<${tenths(0.1)}` : tenths(value));
export const total = (rows, field) => rows.reduce((sum, row) => sum + row[field], 0);
export const ranked = (rows, field) =>
  rows.filter((row) => row[field] > 0).sort((one, other) => other[field] - one[field]);
export const userLink = (user) =>
  h("a", { href: `#/jobs?${new URLSearchParams({ user })}`, title: user }, userName(user));

const groupLink = (name) =>
  name === null
    ? h("span.muted", {}, "No group")
    : h("a", { href: `#/quotas?${new URLSearchParams({ search: name })}`, title: name }, name);

export const legend = () =>
  h("p.hours-legend", {}, h("span", {}, h("i"), "Held"), h("span", {}, h("i.idle"), "Held, but idle"));

/** Draws one page of a report's rows, largest first. Every page has the same scale. */
export function chart({ by, rows }, measure, place) {
  const { title, field } = MEASURES.get(measure);
  const [all, sum] = [ranked(rows, field), total(rows, field)];
  const found = all.filter((row) => matches(place.query.search, row.name ?? ""));
  const [shown, buttons] = pageOf(found, PAGE, `${by}s`, place);
  const none = all.length ? `No ${by} of that name has any.` : "There are none in this period.";
  if (!shown.length) return h("p.nothing", {}, none);

  const bar = (row) =>
    h(
      "span.hours-bar",
      { "aria-hidden": "true", vars: { part: row[field] / all[0][field] } },
      measure !== "cpu" && h("i.idle", { vars: { part: row.idle_gpu_hours / row[field] } }),
    );
  const idlePart = (row) => percent(row.idle_gpu_hours / row.gpu_hours);
  const columns = [
    [title, (row) => h("span.hours", {}, bar(row), h("b", {}, hours(row[field])))],
    ["Of all", (row) => percent(row[field] / sum), "figure wide"],
    measure === "gpu" && ["Idle hours", (row) => hours(row.idle_gpu_hours), "figure wide"],
    measure !== "cpu" && ["Idle", idlePart, "figure"],
  ].filter(Boolean);
  const line = (row) =>
    h(
      "tr",
      { key: row.name ?? "" },
      h("th", { scope: "row" }, by === "user" ? userLink(row.name) : groupLink(row.name)),
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))),
    );
  const head = [[by === "user" ? "User" : "Group"], ...columns].map(([text, , kind]) =>
    h("th", { scope: "col", class: kind }, text),
  );
  const figures = h(
    "table.hours-chart",
    { "aria-label": `${title} by ${by}`, vars: { digits: hours(all[0][field]).length } },
    h("thead", {}, h("tr", {}, head)),
    h("tbody", {}, shown.map(line)),
  );
  return [figures, buttons];
}
