// The page of workers: each one's use and labels, with buttons for admins to drain it.

import { act, actionButton } from "./actions.js";
import { get, post } from "./api.js";
import { h, update } from "./dom.js";
import { CONDITIONS, condition, gpuTiles, idleNotes, tile } from "./gpus.js";
import { reworded } from "./messages.js";
import { matches, pageOf, searchBox } from "./paging.js";
import { badge, button, empty, heading, meter, table } from "./parts.js";
import { number, plural, size, when } from "./words.js";

const PAGE = 50;
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const labelsOf = (worker) =>
  Object.entries(worker.labels)
    .filter(([key]) => key !== "name")
    .map(([key, value]) => `${key}=${value}`);

export const noWorkers = () =>
  empty(
    "No workers yet",
    "A worker is a machine that runs jobs. An admin adds one in a terminal on that machine.",
    "dibs worker start",
  );

const usageCell = (name, words) => (worker) => {
  const [total, used] = [worker.total[name], worker.total[name] - worker.free[name]];
  if (!total) return "";
  if (!worker.online) return h("span.muted", {}, `unknown, of ${words(total)}`);
  return meter(used, total, `${words(used)} of ${words(total)}`);
};

const hasGpu = (worker, kind) => worker.devices.some((gpu) => condition(gpu, worker) === kind);

function notes(worker) {
  const { status, allocation } = worker;
  const until = allocation?.ends_at ? ` until ${when(allocation.ends_at)}` : "";
  const texts = [
    status && reworded(status),
    allocation && `borrowed from ${allocation.provider}${until}`,
    worker.gpu_pause_trouble && `cannot pause jobs that have GPUs: ${worker.gpu_pause_trouble}`,
  ];
  return [texts.filter(Boolean).map((text) => h("small", {}, text)), idleNotes(worker)];
}

/** Builds the cell with the name. On a phone it also has the GPUs and the notes. */
const nameCell = (worker) => [
  h("a", { href: `#/?${new URLSearchParams({ search: `name=${worker.name}` })}` }, worker.name),
  h("div.narrow", {}, gpuTiles(worker), notes(worker)),
];

function drainButton({ name, state, drained_by }) {
  // A drained worker that went offline with work on it has the state "offline".
  const verb = drained_by || state.startsWith("drain") ? "Undrain" : "Drain";
  const change = async () => {
    const worker = await post(`/workers/${encodeURIComponent(name)}/${verb.toLowerCase()}`);
    const left = worker.running ? `, and finishes ${plural(worker.running, "task")}` : "";
    if (verb === "Drain") return `${name} takes no new work${left}.`;
    return worker.state === "ready"
      ? `${name} takes work again.`
      : `${name} is undrained, but ${worker.state}.`;
  };
  return actionButton(verb, `${verb} ${name}`, () => act(change), { key: "drain" });
}

/** Builds the key to the tiles. Each entry counts the site's GPUs in one condition, and filters by it. */
function gpuKey(workers, chosen, choose) {
  const kinds = workers.flatMap((worker) => worker.devices.map((gpu) => condition(gpu, worker)));
  const entry = ([kind, words]) => {
    const count = kinds.filter((one) => one === kind).length;
    const text = [tile(kind), h("strong", {}, number(count)), ` ${words}`];
    const attributes = { key: kind, "aria-pressed": String(kind === chosen) };
    return (
      (count > 0 || kind === chosen) && button(text, () => choose(kind === chosen ? "" : kind), attributes)
    );
  };
  const attributes = { key: "key", role: "group", "aria-label": "GPUs" };
  return (
    kinds.length > 0 &&
    h("div.gpu-key", attributes, h("span.muted", {}, "GPUs"), Object.entries(CONDITIONS).map(entry))
  );
}

export function workersPage({ query, change, me }) {
  const list = h("div");
  const columns = [
    ["Worker", nameCell, "name"],
    ["State", (worker) => [badge(worker.state), h("div.wide", {}, notes(worker))]],
    ["GPUs", gpuTiles, "wide"],
    ["CPUs in use", usageCell("cpu", number)],
    ["Memory in use", usageCell("mem", size), "wide"],
    ["Running", (worker) => number(worker.running), "wide figure"],
    ["Labels", (worker) => labelsOf(worker).map((label) => h("span.label", {}, label)), "wide labels"],
    me.admin && [h("span.unseen", {}, "Actions"), drainButton, "buttons"],
  ];

  function draw(all) {
    const wanted = (worker) =>
      matches(query.search, worker.name, worker.state, ...labelsOf(worker)) &&
      (!query.gpus || hasGpu(worker, query.gpus));
    const found = all.filter(wanted).sort((one, other) => byName(one.name, other.name));
    const [shown, buttons] = pageOf(found, PAGE, "first", { query, change });
    const none = all.length ? empty("No workers match", "Try another name, state or label.") : noWorkers();
    update(
      list,
      gpuKey(all, query.gpus, (gpus) => change({ gpus, first: 0 })),
      shown.length ? table("Workers", columns, shown, (worker) => worker.name) : none,
      buttons,
    );
  }

  const tools = searchBox("Name, state or label", query.search, (search) => change({ search, first: 0 }));
  return {
    title: "Workers",
    root: h("div", {}, heading("Workers", tools), list),
    load: () => get("/workers", { holders: true }),
    draw,
  };
}
