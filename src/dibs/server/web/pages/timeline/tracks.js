// Draws each worker with its lanes, the states of its GPUs and its bars.

import { h } from "../dom.js";
import { now } from "../live.js";
import { badge } from "../parts.js";
import { amounts, number, plural, size } from "../words.js";
import { across, drawBar } from "./bars.js";
import { gpuState, laneName, SITE } from "./describe.js";

const OPEN = ["ready", "site"];
const CLOSED_GPUS = { aside: "Set aside", outside: "In use outside dibs" };

function workerSummary({ name, state, total, devices, partial }) {
  const model = devices[0]?.model?.replace(/^NVIDIA /, "");
  const gpus = devices.length > 0 && model && `${devices.length} × ${model}`;
  const machine = () => `${plural(total.cpu, "CPU")}${total.mem ? `, ${size(total.mem)}` : ""}`;
  const pools = () => Object.entries(total).map((pair) => amounts(Object.fromEntries([pair])));
  const rest = name === SITE ? pools() : [state !== "peer" && machine()];
  return h(
    "div.about",
    {},
    h("div", {}, h("strong", { title: name }, name), !OPEN.includes(state) && badge(state)),
    [gpus, ...rest, partial && "Zoom in to see every claim"].filter(Boolean).map((text) => h("small", {}, text)),
  );
}

function laneLabel(lane) {
  const { state, note } = gpuState(lane) ?? {};
  const { name, free } = lane.worker;
  const more = lane.device ? note : `(${name === SITE ? amounts(free) || "none" : number(free.cpu ?? 0)} free now)`;
  const title = [laneName(lane), more].filter(Boolean).join(" ");
  return h(
    "div",
    { vars: { height: lane.height } },
    h("span.gpu-name", { title, "data-gpu": state }, laneName(lane), state === "idle" && " idle"),
  );
}

/** Marks the time since a GPU fell idle, or the time from now on if no job can have the GPU. */
function gpuMark(lane, range) {
  const [{ state, idleMs }, { top, height }] = [gpuState(lane) ?? {}, lane];
  if (state === "idle" && range.shows(now()))
    return h("i.idle-time", { vars: { top, height, ...across(range, now() - idleMs, now()) } });
  const vars = { top, height, ...across(range, now(), Infinity) };
  const isClosed = Object.hasOwn(CLOSED_GPUS, state) && vars.width > 0;
  return isClosed && h("b.closed", { "data-gpu": state, vars }, h("span", {}, CLOSED_GPUS[state]));
}

/** `view` is as for `drawBar`. */
export function track({ worker, lanes, blocks, height }, view) {
  // A worker whose state is unknown, or that takes no new work, must not look free.
  const closed =
    !OPEN.includes(worker.state) &&
    h("b.closed", { vars: across(view.range, worker.state === "peer" ? 0 : now(), Infinity) });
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
      lanes.map((lane) => h("div.lane", { "data-lane": lane.number, vars: { height: lane.height } })),
      closed,
      lanes.map((lane) => gpuMark(lane, view.range)),
      blocks.map((block) => drawBar(block, view)),
    ),
  );
}
