// The timeline: workers and their GPUs down the side, and time across.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { now } from "../live.js";
import { pager } from "../paging.js";
import { empty, toast } from "../parts.js";
import { DAY, HOUR, number } from "../words.js";
import { noWorkers } from "../workers.js";
import { axis, gridLines } from "./axis.js";
import { Cursor } from "./cursor.js";
import { listenToPointer } from "./drag.js";
import { KEYS, listenToKeys } from "./keys.js";
import { layOut } from "./layout.js";
import { figures, nextInLine } from "./overview.js";
import { Range } from "./range.js";
import { minuteBefore } from "./times.js";
import { legend, toolbar } from "./toolbar.js";
import { track } from "./tracks.js";

const PAGE = 20;
const QUEUE_ENTRIES = 12;
const FRAME_PX = 330; // About the height of all that is above and below the tracks.
const TALLEST_ROW_PX = 40;

/** The dialogs' modules are loaded after the first drawing, so that they do not delay it. */
const loadDialogs = () => import("./dialogs/index.js").catch(() => null);

/** Rows grow to fill the window, and are never too small for a finger. */
function rowHeight(rows) {
  const leastPx = matchMedia("(pointer: coarse)").matches ? 32 : 24;
  return Math.max(leastPx, Math.min(TALLEST_ROW_PX, Math.floor((innerHeight - FRAME_PX) / rows)));
}

export function timelinePage({ query, change, me, signal }) {
  const [stats, scale, grid, tracks, after] = ["stats", "axis", "rules", "tracks", "after"].map((name) =>
    h(`div.${name}`),
  );
  const queue = h("aside.queue", { "aria-label": "Next in line" });
  const board = h(
    "div.board",
    { tabindex: 0, role: "application", "aria-label": "Timeline", "aria-describedby": "keys" },
    grid,
    tracks,
  );
  const cursor = new Cursor(board);
  const drawn = new EventTarget();
  let usualSpan = matchMedia("(max-width: 700px)").matches ? "4h" : "12h";
  let last = null;

  const wantedRange = () => new Range(query, usualSpan);
  const zoomTo = (name) => change(wantedRange().zoomed(name, !query.start));

  /** What the dialogs know of the page. */
  const timeline = {
    me,
    /** The workers in view, as `layOut` returns them. */
    tracks: [],
    /** Calls a function after each drawing, until a dialog closes. */
    watch(box, action) {
      drawn.addEventListener("drawn", action);
      box.addEventListener("close", () => drawn.removeEventListener("drawn", action));
    },
    /** Brings a bar into view. */
    reveal({ worker, from, to }) {
      const range = wantedRange();
      if (from >= range.end || to <= range.start) change(range.around(from));
      if (!timeline.tracks.some((one) => one.worker.name === worker)) tools.searchFor(worker);
    },
  };

  async function openDialog(show) {
    const dialogs = await loadDialogs();
    if (!dialogs) toast("A part of the page did not load. Reload the page.");
    else if (!signal.aborted && !document.querySelector("dialog[open]")) await show(dialogs);
  }

  const onOpen = (bar) => openDialog(({ showDetails }) => showDetails(bar, timeline));

  async function onChosen({ lanes, from, to }, booking) {
    const devices = lanes.flatMap((lane) => lane.device?.id ?? []);
    const place = { worker: lanes[0]?.worker.name ?? null, devices, from, to };
    if (to <= now()) toast("That time has passed.");
    else if (booking) await openDialog(({ showEditing }) => showEditing(booking.id, timeline, place));
    else await openDialog(({ showNewBooking }) => showNewBooking(place, timeline));
    if (board.matches(":focus-visible") && cursor.head) cursor.moveTo(cursor.head.lane, cursor.head.time);
    else cursor.clear();
  }

  async function load() {
    let range = wantedRange();
    const [start, end] = [range.start, range.end].map((moment) => new Date(moment).toISOString());
    const filters = { start, end, search: query.search, cursor: query.cursor, limit: PAGE };
    const [page, overview] = await Promise.all([
      get("/timeline", filters),
      get("/overview", { heads: QUEUE_ENTRIES }),
    ]);
    // The zoom is fitted only as the page opens, so that it never changes under the pointer.
    if (!last && !query.span && !query.start) {
      usualSpan = range.fittedTo(page.workers.flatMap((worker) => worker.bars));
      range = wantedRange();
    }
    return { range, page, overview };
  }

  function drawTracks({ range, page }) {
    const laidOut = page.workers.map((worker) => layOut(worker, range));
    const lanes = laidOut.flatMap((one) => one.lanes);
    for (const [place, lane] of lanes.entries()) lane.number = place;
    const rowPx = rowHeight(laidOut.reduce((rows, one) => rows + one.height + 0.5, 0));
    const view = { range, widthPx: grid.clientWidth, rowPx, me, onOpen };
    const ticks = range.ticks(Math.max(3, view.widthPx / (range.length > 2 * DAY ? 84 : 68)));
    const none =
      query.search || query.cursor
        ? empty("No workers match", "Try another name, label or model of GPU.")
        : noWorkers();
    board.style.setProperty("--row", `${rowPx}px`);
    update(scale, axis(range, ticks, view.widthPx));
    update(grid, lanes.length > 0 && gridLines(range, ticks));
    update(tracks, lanes.length ? laidOut.map((one) => track(one, view)) : none);
    cursor.show(lanes, range);
    timeline.tracks = laidOut;
  }

  function draw(answer) {
    const { range, page, overview } = answer;
    const first = Number(query.cursor) || 0;
    if (!last) setTimeout(loadDialogs, 100);
    last = answer;
    update(stats, figures(overview, me));
    update(queue, nextInLine(overview, me));
    tools.draw(range);
    drawTracks(answer);
    update(
      after,
      pager(
        `Workers ${number(first + 1)}–${number(first + page.workers.length)} of ${number(page.matching)}`,
        ["Previous", first > 0 && (() => change({ cursor: Math.max(0, first - PAGE) }))],
        ["Next", page.next && (() => change({ cursor: page.next }))],
      ),
    );
    drawn.dispatchEvent(new Event("drawn"));
  }

  const tools = toolbar({
    query,
    change,
    wantedRange,
    zoomTo,
    onBook: () => onChosen({ lanes: [], from: now(), to: minuteBefore(now()) + HOUR }),
    onList: () => openDialog(({ showMyBookings }) => showMyBookings(timeline)),
  });
  const help = h("div.help", {}, legend(), cursor.announcement, h("p", { id: "keys" }, KEYS));
  board.append(cursor.marks);
  listenToPointer(board, cursor, { wantedRange, change, onChosen });
  listenToKeys(board, cursor, { wantedRange, change, zoomTo, onChosen, onOpen });
  addEventListener("resize", () => last && drawTracks(last), { signal });
  const calendar = h("div.calendar", {}, h("div.card", {}, tools.root, scale, board, help), after);
  return {
    title: "Timeline",
    root: h("div.dashboard", {}, h("h1.unseen", {}, "Timeline"), stats, calendar, queue),
    load,
    draw,
  };
}
