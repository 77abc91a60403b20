// The keyboard's cursor, and the lanes and time that the keyboard or the pointer has chosen.

import { when } from "../words.js";
import { h, update } from "../dom.js";
import { now } from "../live.js";
import { across } from "./bars.js";
import { describe, gpuState, laneName } from "./describe.js";
import { lengthText, minuteBefore, periodText } from "./times.js";

function choiceText({ from, to }) {
  const start = to > now() ? Math.max(from, minuteBefore(now())) : from;
  return `${periodText(start, to)} (${lengthText(to - start)})`;
}

/** Says what it means that a lane has no bar until a time. */
function emptyText({ worker, device }, to) {
  if (to <= now()) return "nothing ran";
  if (worker.state === "peer") return "unknown. Enter asks the peer";
  if (worker.state !== "ready") return `the worker is ${worker.state}`;
  return device?.fault ? "set aside" : "nothing planned. Enter books it";
}

export class Cursor {
  /** The lanes and the range that are drawn. */
  lanes = [];
  range = null;
  /** The cursor's position as `{lane, time}`, where the time is the start of a step. */
  head = null;
  anchor = null;
  /** The bar that the cursor was moved to, among the bars that it touches. */
  on = null;
  /** What the pointer has chosen, as `{lanes, from, to}`. */
  dragged = null;
  marks = h("div.overlay");
  announcement = h("p.announcement", { "aria-live": "polite" });

  constructor(board) {
    this.board = board;
  }

  show(lanes, range) {
    [this.lanes, this.range] = [lanes, range];
    // The cursor stays on its GPU when workers are added or removed above it.
    const kept = (place) => place && this.current(place.lane) && { ...place, lane: this.current(place.lane) };
    [this.head, this.anchor] = [kept(this.head), kept(this.anchor)];
    this.drag(this.dragged);
  }

  /** Finds a lane of an earlier drawing in the present one. */
  current = (lane) => this.lanes.find((one) => one.key === lane.key);

  lanesBetween = (one, other) =>
    this.lanes.slice(Math.min(one.number, other.number), Math.max(one.number, other.number) + 1);

  /** Moves the cursor. A selection that is extended stays within its worker. */
  moveTo(lane, time, extend = false) {
    this.anchor = extend ? (this.anchor ?? this.head) : null;
    const allowed = lane && (!this.anchor || lane.worker === this.anchor.lane.worker);
    this.head = { lane: allowed ? lane : this.head.lane, time };
    this.drag(null);
  }

  drag(choice) {
    const lanes = choice?.lanes.map(this.current).filter(Boolean);
    this.dragged = lanes?.length ? { ...choice, lanes } : null;
    this.#draw();
    const text = this.choice ? this.#describe() : "";
    if (this.announcement.textContent !== text) this.announcement.textContent = text;
  }

  clear() {
    this.head = this.anchor = null;
    this.drag(null);
  }

  get choice() {
    if (this.dragged || !this.head) return this.dragged;
    const [one, other] = [this.anchor ?? this.head, this.head];
    return {
      lanes: this.lanesBetween(one.lane, other.lane),
      from: Math.min(one.time, other.time),
      to: Math.max(one.time, other.time) + this.range.snapMs,
    };
  }

  get bars() {
    const { lanes, from, to } = this.choice;
    const touched = this.anchor ? [] : lanes[0].bars.filter((bar) => bar.from < to && bar.to > from);
    const chosen = touched.find((bar) => bar.from === this.on?.from && bar.id === this.on.id);
    return chosen ? [chosen] : touched;
  }

  #describe() {
    const { lanes, from, to } = this.choice;
    const place = `${lanes[0].worker.name}, ${lanes.map(laneName).join(", ")}`;
    if (this.anchor || this.dragged) return `${place}: ${choiceText(this.choice)}`;
    if (!this.range.shows(from)) return `${place}, ${when(from)}: loading`;
    const what = this.bars.slice(0, 3).map(describe).join("; ") || emptyText(lanes[0], to);
    const { state = "free", note } = gpuState(lanes[0]) ?? {};
    return `${place}, ${when(from)}: ${what}${state === "free" ? "" : `. The GPU ${note}`}`;
  }

  #draw() {
    if (!this.choice) return update(this.marks);
    const { lanes, from, to } = this.choice;
    const { left, width } = across(this.range, from, to);
    const box = (lane) => this.board.querySelector(`[data-lane="${lane.number}"]`).getBoundingClientRect();
    const boardTop = this.board.getBoundingClientRect().top;
    const text = (this.anchor || this.dragged) && choiceText(this.choice);
    // Neighbouring lanes share one mark.
    const neighbours = Map.groupBy(lanes, (lane, index) => lane.number - index);
    const marks = [...neighbours.values()].map((some, index) => {
      const [{ top }, { bottom }] = [box(some[0]), box(some.at(-1))];
      const vars = { left, width, y: `${top - boardTop}px`, tall: `${bottom - top}px` };
      return h("div.choice", { vars }, !index && text && h("span", {}, text));
    });
    update(this.marks, marks);
  }
}
