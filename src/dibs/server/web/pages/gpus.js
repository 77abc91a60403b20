// Shows what each GPU of a worker is doing, as a row of tiles.

import { h } from "./dom.js";
import { jobLink } from "./parts.js";
import { duration } from "./words.js";

const IDLE_S = 5; // Shorter idle times are only the gaps in ordinary work.

/** The conditions of a GPU, in the order of the key. */
export const CONDITIONS = {
  free: "free",
  held: "in use",
  idle: "held but idle",
  outside: "used outside dibs",
  aside: "set aside",
  closed: "unavailable",
};

export function condition({ fault, foreign, holders }, worker) {
  if (!worker.online) return "closed";
  if (fault) return "aside";
  if (foreign) return "outside";
  if (!holders.length) return worker.state === "ready" ? "free" : "closed";
  if (holders.some((one) => one.kind === "downtime")) return "closed";
  return holders.every((one) => one.idle_s >= IDLE_S) ? "idle" : "held";
}

export const tile = (kind, text = "", more = {}) => h("span.gpu", { "data-condition": kind, ...more }, text);

const holder = ({ kind, id, user }) => `${user}'s ${kind} ${id}`;

export function gpuTiles(worker) {
  const one = (gpu, place) => {
    const kind = condition(gpu, worker);
    const about = [CONDITIONS[kind], gpu.model, ...gpu.holders.map(holder)].filter(Boolean);
    const label = `GPU ${gpu.id}: ${about.join(", ")}`;
    return tile(kind, gpu.id.length > 3 ? place : gpu.id, { role: "img", "aria-label": label, title: label });
  };
  return h("span.gpus", {}, worker.devices.map(one));
}

/** Says who leaves which GPUs idle. The worker's own status explains the other troubles. */
export function idleNotes(worker) {
  const idle = worker.devices.filter((gpu) => condition(gpu, worker) === "idle");
  const pairs = idle.flatMap((gpu) => gpu.holders.map((one) => ({ ...one, gpu: gpu.id })));
  return [...Map.groupBy(pairs, holder)].map(([name, held]) => {
    const ids = [...new Set(held.map((one) => one.gpu))].join(", ");
    const idleMs = 1000 * Math.min(...held.map((one) => one.idle_s));
    const who = held[0].kind === "job" ? jobLink(held[0].id, name) : name;
    return h("small", {}, `GPU ${ids} idle for ${duration(idleMs)} in `, who);
  });
}
