// Draws the axis, and each worker with its bars.

import { h } from "../dom.js";
import { now } from "../live.js";
import { badge, hue } from "../parts.js";
import { between, clock, day, duration, number, plural, size, when } from "../words.js";
import { describe, title } from "./details.js";

const across = (range, from, to) => ({ left: range.place(from), width: range.place(to) - range.place(from) });
const isMidnight = (moment) => new Date(moment).toTimeString().startsWith("00:00");

export function axis(range, ticks, widthPx) {
  const here = range.place(now());
  const apart = (tick, place, px) => Math.abs(range.place(tick) - place) * widthPx > px;
  const legible = ticks.filter((tick) => {
    const halfPx = isMidnight(tick) ? 40 : 28;
    return apart(tick, 0, halfPx) && apart(tick, 1, halfPx) && apart(tick, here, halfPx + 20);
  });
  const labels = legible.map((tick) => {
    const kind = isMidnight(tick) ? "span.tick.day" : "span.tick";
    return h(kind, { vars: { left: range.place(tick) } }, isMidnight(tick) ? day(tick) : clock(tick));
  });
  const mark = here > 0 && here < 1 && h("span.now", { key: "now", vars: { left: here } }, "now");
  return [h("div.corner", {}, day(range.start)), h("div.scale", {}, labels, mark)];
}

export function gridLines(range, ticks) {
  const lines = ticks.map((tick) =>
    h(isMidnight(tick) ? "i.day" : "i", { vars: { left: range.place(tick) } }),
  );
  return [h("b.past", { vars: { width: range.place(now()) } }), lines];
}

function until(bar) {
  if (bar.kind === "earmark") return bar.start ? `starts by ${when(bar.from)}` : "next";
  if (bar.to <= now() || !["run", "lease", "booking"].includes(bar.kind)) return null;
  if (bar.from > now()) return between(bar.from, bar.to);
  return bar.to === Infinity ? "no limit" : `until ${when(bar.to)}`;
}

function block({ bar, top, height }, range, onOpen) {
  const { left, width } = across(range, bar.from, bar.to);
  const within = (moment) => (width ? Math.min(1, Math.max(0, (range.place(moment) - left) / width)) : 0);
  const vars = { left, width, top, height, done: within(now()), ...(bar.user && { hue: hue(bar.user) }) };
  const strips = bar.members.map((one) =>
    h("i", { vars: { left: within(one.from), width: within(one.to) - within(one.from) } }),
  );
  const owner = bar.kind !== "downtime" && bar.user;
  return h(
    "button.bar",
    {
      key: `${bar.kind} ${bar.id} ${top}`,
      type: "button",
      tabindex: -1,
      title: describe(bar),
      "aria-label": describe(bar),
      "data-kind": bar.kind,
      "data-state": bar.state,
      "data-over": bar.to <= now() && bar.state !== "running",
      "data-nobody": !owner,
      "data-tall": height > 1,
      "data-endless": bar.to === Infinity,
      vars,
      onclick: () => onOpen(bar),
    },
    h(
      "span.words",
      {},
      owner && h("b", {}, owner),
      h("span", {}, title(bar)),
      until(bar) && h("small", {}, until(bar)),
    ),
    bar.kind !== "more" && strips,
  );
}

function workerSummary({ name, state, total, devices, partial }) {
  const model = devices[0]?.model?.replace(/^NVIDIA /, "");
  const gpus = devices.length > 0 && model && `${devices.length} × ${model}`;
  const rest = state !== "peer" && `${plural(total.cpu, "CPU")}${total.mem ? `, ${size(total.mem)}` : ""}`;
  return h(
    "div.about",
    {},
    h("div", {}, h("strong", { title: name }, name), state !== "ready" && badge(state)),
    [gpus, rest, partial && "Zoom in to see every claim"].filter(Boolean).map((text) => h("small", {}, text)),
  );
}

export const laneName = ({ device }) => (device ? `GPU ${device.id}` : "CPUs");

function laneLabel(lane) {
  const { device, worker } = lane;
  const idle = worker.state === "ready" && device?.free >= 1 && !device.foreign;
  const note = device ? (device.status ?? (idle && "free now")) : `${number(worker.free.cpu ?? 0)} free now`;
  const more = {
    title: [laneName(lane), note].filter(Boolean).join(": "),
    "data-idle": idle,
    "data-foreign": device?.foreign,
  };
  return h("span", { vars: { height: lane.height }, ...more }, laneName(lane));
}

export function track({ worker, lanes, blocks, height }, range, onOpen) {
  // A worker whose state is unknown, or that takes no new work, must not look free.
  const closed =
    worker.state !== "ready" &&
    h("b.closed", { vars: across(range, worker.state === "peer" ? 0 : now(), Infinity) });
  const rows = lanes.map((lane) =>
    h("div.lane", { "data-lane": lane.number, vars: { height: lane.height } }),
  );
  const foreign = lanes
    .filter((lane) => lane.device?.foreign || lane.device?.fault)
    .map(({ top, height, device }) =>
      h(
        "b.closed.foreign",
        { vars: { top, height, ...across(range, now(), Infinity) } },
        device.fault ? "Set aside" : "In use outside dibs",
      ),
    );
  return h(
    "div.track",
    {
      key: worker.name,
      role: "group",
      "aria-label": worker.name,
      "data-state": worker.state,
      vars: { rows: height },
    },
    workerSummary(worker),
    h("div.names", {}, lanes.map(laneLabel)),
    h(
      "div.field-of-time",
      {},
      rows,
      closed,
      foreign,
      blocks.map((one) => block(one, range, (bar) => onOpen(bar, worker))),
    ),
  );
}

export const choiceText = (from, to) => `${between(from, to)} (${duration(to - from)})`;
