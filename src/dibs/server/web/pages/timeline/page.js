// The timeline: workers and their GPUs down the side, and time across.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { now } from "../live.js";
import { button, empty, pager, searchBox, toast } from "../parts.js";
import { DAY, HOUR, number } from "../words.js";
import { noWorkers } from "../workers.js";
import { showBooking } from "./booking.js";
import { Cursor } from "./cursor.js";
import { showDetails } from "./details.js";
import { listenToPointer } from "./drag.js";
import { KEYS, listenToKeys } from "./keys.js";
import { layOut } from "./layout.js";
import { figures, nextInLine } from "./overview.js";
import { Range, SPANS } from "./range.js";
import { axis, gridLines, track } from "./tracks.js";

const PAGE = 20;
const LEGEND = [
  ["run", "running", "Running"],
  ["run", "succeeded", "Ended"],
  ["run", "failed", "Failed"],
  ["lease", "active", "Lease"],
  ["booking", "confirmed", "Booking"],
  ["earmark", "queued", "Earmark"],
  ["downtime", "confirmed", "Downtime"],
];

const legend = () =>
  LEGEND.map(([kind, state, text]) => {
    const over = ["succeeded", "failed"].includes(state);
    return h(
      "span",
      {},
      h("i.bar", {
        "data-kind": kind,
        "data-state": state,
        "data-over": over,
        "data-nobody": kind === "downtime",
      }),
      text,
    );
  });

export function timelinePage({ query, change, me, signal }) {
  const [stats, zooms, scale, grid, tracks, after] = [
    "stats",
    "group",
    "axis",
    "rules",
    "tracks",
    "after",
  ].map((name) => h(`div.${name}`));
  const queue = h("aside.queue", { "aria-label": "Next in line" });
  const board = h(
    "div.board",
    { tabindex: 0, role: "application", "aria-label": "Timeline", "aria-describedby": "keys" },
    grid,
    tracks,
  );
  const cursor = new Cursor(board);
  let last = null;

  const pan = (parts) => change(new Range(query).moved(parts));
  const zoomTo = (name) => change(new Range(query).zoomed(name, !query.start));
  const follow = () => change({ start: "" });
  const onOpen = (bar, worker) => showDetails(bar, worker, me);

  function onChosen(choice) {
    const done = () =>
      board.matches(":focus-visible") && cursor.head
        ? cursor.moveTo(cursor.head.lane, cursor.head.time)
        : cursor.clear();
    const atPeer = choice.lanes[0].worker.state === "peer";
    if (!atPeer && choice.to > now()) return showBooking(choice, done);
    toast(atPeer ? "To book at a peer, use dibs book add --site." : "That time has passed.");
    done();
  }

  async function load() {
    const range = new Range(query);
    const [start, end] = [range.start, range.end].map((moment) => new Date(moment).toISOString());
    const filters = { start, end, search: query.search, cursor: query.cursor, limit: PAGE };
    const [page, overview] = await Promise.all([get("/timeline", filters), get("/overview")]);
    return { range, page, overview };
  }

  function draw(answer) {
    last = answer;
    const { range, page, overview } = answer;
    const laidOut = page.workers.map((worker) => layOut(worker, range));
    const lanes = laidOut.flatMap((one) => one.lanes);
    for (const [place, lane] of lanes.entries()) lane.number = place;
    const ticks = range.ticks(Math.max(3, grid.clientWidth / (range.length > 2 * DAY ? 84 : 68)));
    const first = Number(query.cursor) || 0;
    const none =
      query.search || first
        ? empty("No workers match", "Try another name, label or model of GPU.")
        : noWorkers();
    update(stats, figures(overview, me));
    update(queue, nextInLine(overview, me));
    update(
      zooms,
      [...SPANS.keys()].map((name) =>
        button(name, () => zoomTo(name), { "aria-pressed": String(name === range.name) }),
      ),
    );
    update(scale, axis(range, ticks, grid.clientWidth));
    update(grid, lanes.length > 0 && gridLines(range, ticks));
    update(tracks, lanes.length ? laidOut.map((one) => track(one, range, onOpen)) : none);
    update(
      after,
      pager(
        `Workers ${number(first + 1)}–${number(first + page.workers.length)} of ${number(page.matching)}`,
        ["Previous", first > 0 && (() => change({ cursor: Math.max(0, first - PAGE) }))],
        ["Next", page.next && (() => change({ cursor: page.next }))],
      ),
    );
    cursor.show(lanes, range);
  }

  const bookAnywhere = () => showBooking({ lanes: [], from: now(), to: now() + HOUR + 999 }, () => {});
  const tools = h(
    "div.toolbar",
    {},
    searchBox("Worker, label or GPU model", query.search, (search) => change({ search, cursor: "" })),
    h(
      "div.group",
      {},
      button("‹", () => pan(-0.5), { "aria-label": "Earlier" }),
      button("Now", follow),
      button("›", () => pan(0.5), { "aria-label": "Later" }),
    ),
    zooms,
    button("Book…", bookAnywhere, { class: "primary" }),
  );
  const help = h(
    "div.help",
    {},
    h(
      "div.legend",
      {},
      legend(),
      h("span", {}, h("b", {}, "GPU"), "Free now"),
      h("span", {}, h("i.closed"), "Unavailable"),
      h("span.hint", {}, "Drag across free time to book it"),
    ),
    cursor.announcement,
    h("p", { id: "keys" }, KEYS),
  );
  board.append(h("div.overlay", {}, cursor.mark));
  listenToPointer(board, cursor, onChosen);
  listenToKeys(board, cursor, {
    onChosen,
    onOpen,
    pan,
    follow,
    zoom: (steps) => zoomTo(new Range(query).neighbour(steps)),
  });
  addEventListener("resize", () => last && draw(last), { signal });
  const chart = h("div.chart", {}, h("div.card", {}, tools, scale, board, help), after);
  return {
    title: "Timeline",
    root: h("div.dashboard", {}, h("h1.unseen", {}, "Timeline"), stats, chart, queue),
    load,
    draw,
  };
}
