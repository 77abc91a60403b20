// The controls above the timeline, and the legend below it.

import { h, update } from "../dom.js";
import { now } from "../live.js";
import { searchBox } from "../paging.js";
import { button } from "../parts.js";
import { DAY } from "../words.js";
import { SPANS } from "./range.js";
import { fieldValue } from "./times.js";

const FURTHEST_MS = 50 * 365 * DAY;
const BARS = [
  ["run", "running", "Running"],
  ["run", "paused", "Paused"],
  ["run", "succeeded", "Ended"],
  ["run", "failed", "Failed"],
  ["lease", "active", "Lease"],
  ["booking", "confirmed", "Booking"],
  ["earmark", "queued", "Earmark"],
  ["downtime", "confirmed", "Downtime"],
];
const GPUS = { free: "Free now", idle: "Held but idle", outside: "Used outside dibs", aside: "Set aside" };

export function legend() {
  const bars = BARS.map(([kind, state, text]) => {
    const over = ["succeeded", "failed"].includes(state);
    const looks = { "data-kind": kind, "data-state": state, "data-over": over };
    return h("span", {}, h("i.bar", { ...looks, "data-nobody": kind === "downtime" }), text);
  });
  const gpus = Object.entries(GPUS).map(([state, text]) =>
    h("span", {}, h("span.gpu-name", { "data-gpu": state }, "GPU"), text),
  );
  return [
    h("div.legend", {}, bars, h("span", {}, h("i.closed"), "Unavailable")),
    h(
      "div.legend",
      {},
      gpus,
      h("span.hint", {}, "Drag over free time to book it, or drag your booking or its edge"),
    ),
  ];
}

const dayValue = (moment) => fieldValue(moment).slice(0, 10);

export function toolbar({ query, change, wantedRange, zoomTo, onBook, onList }) {
  const search = searchBox("Find a worker", query.search, (text) => change({ search: text, cursor: "" }));
  const date = h("input", {
    type: "date",
    "aria-label": "Go to a date",
    required: true,
    min: dayValue(now() - FURTHEST_MS),
    max: dayValue(now() + FURTHEST_MS),
    // A year is not valid until all of it has been typed.
    onchange: () => date.validity.valid && change(wantedRange().onDay(date.value)),
    onblur: () => (date.value = dayValue(wantedRange().start)),
  });
  const pan = (parts) => () => change(wantedRange().moved(parts));
  const zooms = h("div.group.zooms");
  const root = h(
    "div.toolbar",
    {},
    search,
    h(
      "div.group.steps",
      {},
      button("‹", pan(-0.5), { "aria-label": "Earlier" }),
      button("Now", () => change({ start: "" })),
      button("›", pan(0.5), { "aria-label": "Later" }),
    ),
    date,
    zooms,
    button("My bookings", onList),
    button("Book…", onBook, { class: "primary" }),
  );

  function draw(range) {
    const zoom = (name) => button(name, () => zoomTo(name), { "aria-pressed": String(name === range.name) });
    update(zooms, [...SPANS.keys()].map(zoom));
    if (document.activeElement !== date) date.value = dayValue(range.start);
  }

  function searchFor(text) {
    search.value = text;
    change({ search: text, cursor: "" });
  }

  return { root, draw, searchFor };
}
