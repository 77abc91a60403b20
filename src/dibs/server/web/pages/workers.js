// The page of workers: each one's use and labels, with buttons for admins to drain it.

import { act, actionButton } from "./actions.js";
import { get, post } from "./api.js";
import { h, update } from "./dom.js";
import { badge, empty, heading, meter, pager, searchBox, table } from "./parts.js";
import { number, size, when } from "./words.js";

const PAGE = 50;
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const labelsOf = (worker) =>
  Object.entries(worker.labels)
    .filter(([key]) => key !== "name")
    .map(([key, value]) => `${key}=${value}`);

export const noWorkers = () =>
  empty(
    "No workers yet",
    "Start the server with --listen and --fleet, and run what it prints on each machine.",
    "dibs worker start --join TOKEN",
  );

const usageCell = (name, words) => (worker) => {
  const [total, used] = [worker.total[name], worker.total[name] - worker.free[name]];
  if (!total) return "";
  if (!worker.online) return h("span.muted", {}, `unknown, of ${words(total)}`);
  return meter(used, total, `${words(used)} of ${words(total)}`);
};

function stateCell({ state, status, allocation }) {
  const until = allocation?.ends_at ? ` until ${when(allocation.ends_at)}` : "";
  const notes = [status, allocation && `borrowed from ${allocation.provider}${until}`];
  return [badge(state), notes.filter(Boolean).map((text) => h("small", {}, text))];
}

function drainButton({ name, state }) {
  const [verb, text] = state.startsWith("drain")
    ? ["undrain", "takes work again"]
    : ["drain", "takes no new work"];
  const go = () =>
    act(() => post(`/workers/${encodeURIComponent(name)}/${verb}`).then(() => `${name} ${text}.`));
  const label = verb === "drain" ? "Drain" : "Undrain";
  return actionButton(label, `${label} ${name}`, go, { key: "drain" });
}

export function workersPage({ query, change, me }) {
  const list = h("div");
  const columns = [
    [
      "Worker",
      ({ name }) => h("a", { href: `#/?${new URLSearchParams({ search: `name=${name}` })}` }, name),
      "name",
    ],
    ["State", stateCell],
    ["GPUs in use", usageCell("gpu", number)],
    ["CPUs in use", usageCell("cpu", number)],
    ["Memory in use", usageCell("mem", size), "wide"],
    ["Running", (worker) => number(worker.running), "wide figure"],
    ["Labels", (worker) => labelsOf(worker).map((label) => h("span.label", {}, label)), "wide labels"],
    me.admin && [h("span.unseen", {}, "Actions"), drainButton, "buttons"],
  ];

  function draw(all) {
    const search = (query.search ?? "").toLowerCase();
    const matches = (worker) =>
      [worker.name, worker.state, ...labelsOf(worker)].join("\n").toLowerCase().includes(search);
    const found = all.filter(matches).sort((one, other) => byName(one.name, other.name));
    const first = Number(query.first) < found.length ? Math.max(0, Number(query.first)) : 0;
    const shown = found.slice(first, first + PAGE);
    const none = all.length ? empty("No workers match", "Try another name, state or label.") : noWorkers();
    update(
      list,
      shown.length ? table("Workers", columns, shown, (worker) => worker.name) : none,
      pager(
        `${number(first + 1)}–${number(first + shown.length)} of ${number(found.length)}`,
        ["Previous", first > 0 && (() => change({ first: Math.max(0, first - PAGE) }))],
        ["Next", first + PAGE < found.length && (() => change({ first: first + PAGE }))],
      ),
    );
  }

  const tools = searchBox("Name, state or label", query.search, (search) => change({ search, first: 0 }));
  return {
    title: "Workers",
    root: h("div", {}, heading("Workers", tools), list),
    load: () => get("/workers"),
    draw,
  };
}
