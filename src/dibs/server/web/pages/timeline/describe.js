// Describes bars and GPUs in words.

import { condition } from "../gpus.js";
import { now } from "../live.js";
import { amounts, capital, duration, plural, when } from "../words.js";
import { endText, periodText } from "./times.js";

const KINDS = {
  run: "Job",
  overrun: "Job",
  earmark: "Earmark for",
  lease: "Lease",
  booking: "Booking",
  downtime: "Downtime",
};
const UNSEEN = ["offline", "lost", "peer"];

export const named = (bar) => bar.id && `${KINDS[bar.kind]} ${bar.id}`;
export const isLive = (bar) => ["tentative", "confirmed", "active"].includes(bar.state);
export const isUnderWay = (bar) => ["preparing", "running", "paused"].includes(bar.state);
export const isOver = (bar) => bar.to <= now() && !isUnderWay(bar);

export function title(bar) {
  if (bar.kind === "more") return `${bar.members.length} more`;
  if (bar.kind === "closing") return `Given back to ${bar.name}`;
  if (bar.kind === "downtime") return bar.name ? `Downtime: ${bar.name}` : "Downtime";
  if (!["run", "overrun"].includes(bar.kind)) return bar.name ?? capital(bar.kind);
  if (bar.name) return bar.count === 1 ? bar.name : `${bar.name} ×${bar.count ?? "many"}`;
  return bar.count ? plural(bar.count, "short run") : "Many runs";
}

export function times(bar) {
  if (bar.start === null) return "when the jobs in its way end; they have no time limit";
  if (bar.state === "paused" && bar.to === Infinity) return `since ${when(bar.from)}, with no planned end`;
  const limit = bar.to === Infinity ? ", with no time limit" : ` until ${endText(bar.to)}`;
  if (bar.kind === "overrun") return `may go on from ${endText(bar.from)}${limit}`;
  if (bar.to === Infinity) return `from ${when(bar.from)}${bar.kind === "closing" ? "" : limit}`;
  const mayEndEarly = isUnderWay(bar) || (bar.kind === "lease" && bar.state === "active");
  return periodText(bar.from, bar.to) + (mayEndEarly && !bar.may_outlast ? " at the latest" : "");
}

export const describe = (bar) =>
  [title(bar), named(bar), bar.user, bar.state, bar.granted && amounts(bar.granted), times(bar)]
    .concat(bar.recurs && "repeats")
    .filter(Boolean)
    .join(" · ");

/** Names a place, as in `atlas, GPUs 2, 3`. */
export const placeText = (worker, devices) =>
  devices.length ? `${worker}, ${devices.length > 1 ? "GPUs" : "GPU"} ${devices.join(", ")}` : worker;

/** The name of the track for the resources that all workers share, and the place of a booking of only those. */
export const SITE = "(site)";

export const laneName = ({ worker, device }) =>
  device ? `GPU ${device.id}` : worker.name.endsWith(SITE) ? "Shared" : "CPUs";

/** Says how a lane's GPU is doing now, as `{state, note}`, if there is anything to say. */
export function gpuState({ worker, device }) {
  const state = device && condition(device, { state: worker.state, online: !UNSEEN.includes(worker.state) });
  if (state === "free") return { state, note: "is free now" };
  if (state === "aside" || state === "outside") return { state, note: device.status };
  if (state !== "idle") return null;
  const idleMs = 1000 * Math.floor(Math.min(...device.holders.map((one) => one.idle_s)));
  return { state, note: `is held, but has been idle for ${duration(idleMs)}`, idleMs };
}
