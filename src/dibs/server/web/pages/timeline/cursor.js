// The timeline's cursor, which the pointer and the keyboard share, and the time range that is selected.

import { h } from "../dom.js";
import { now } from "../live.js";
import { when } from "../words.js";
import { describe } from "./details.js";
import { choiceText, laneName } from "./tracks.js";

export class Cursor {
  lanes = [];
  range = null;
  /** The cursor's position as `{lane, time}`, where the time is the start of a step. */
  head = null;
  anchor = null;
  /** The bar that the cursor was moved to, among the bars that it touches. */
  on = null;
  mark = h("div.choice", { hidden: true });
  announcement = h("p.announcement", { "aria-live": "polite" });

  constructor(board) {
    this.board = board;
  }

  show(lanes, range) {
    // The cursor stays on its GPU when workers are added or removed above it.
    const moved = (place) => {
      const was = place && this.lanes[place.lane];
      const lane = lanes.findIndex(
        (one) => one.worker.name === was?.worker.name && one.device?.id === was.device?.id,
      );
      return lane < 0 ? null : { ...place, lane };
    };
    [this.head, this.anchor] = [moved(this.head), moved(this.anchor)];
    [this.lanes, this.range] = [lanes, range];
    this.#draw();
  }

  /** Moves the cursor. A selection that is extended stays within its worker. */
  moveTo(lane, time, extend = false) {
    const wanted = this.lanes[lane];
    this.anchor = extend ? (this.anchor ?? this.head) : null;
    const allowed = wanted && (!this.anchor || wanted.worker === this.lanes[this.anchor.lane].worker);
    this.head = { lane: allowed ? lane : (this.head?.lane ?? 0), time };
    this.#draw();
    this.#announce();
  }

  clear() {
    this.head = this.anchor = null;
    this.announcement.textContent = "";
    this.#draw();
  }

  get choice() {
    const [one, other] = [this.anchor ?? this.head, this.head];
    const lanes = this.lanes.slice(Math.min(one.lane, other.lane), Math.max(one.lane, other.lane) + 1);
    return {
      lanes,
      from: Math.min(one.time, other.time),
      to: Math.max(one.time, other.time) + this.range.snapMs,
    };
  }

  get bars() {
    const { lanes, from, to } = this.choice;
    const touched = this.anchor ? [] : lanes[0].bars.filter((bar) => bar.from < to && bar.to > from);
    return this.on && touched.some((bar) => bar.from === this.on.from && bar.id === this.on.id)
      ? [this.on]
      : touched;
  }

  #announce() {
    const { lanes, from, to } = this.choice;
    const place = `${lanes[0].worker.name}, ${lanes.map(laneName).join(", ")}`;
    const bare =
      to <= now()
        ? "nothing ran"
        : lanes[0].worker.state === "peer"
          ? "unknown"
          : "nothing planned. Enter books it";
    const what = this.bars.slice(0, 3).map(describe).join("; ") || bare;
    this.announcement.textContent = this.anchor
      ? `${place}: ${choiceText(from, to)}`
      : `${place}, ${when(from)}: ${what}`;
  }

  #draw() {
    this.mark.hidden = !this.head;
    if (!this.head) return;
    const { lanes, from, to } = this.choice;
    const box = (lane) => this.board.querySelector(`[data-lane="${lane.number}"]`).getBoundingClientRect();
    const [first, last] = [box(lanes[0]), box(lanes.at(-1))];
    const top = first.top - this.board.getBoundingClientRect().top;
    const left = this.range.place(from);
    const vars = {
      left,
      width: this.range.place(to) - left,
      y: `${top}px`,
      tall: `${last.bottom - first.top}px`,
    };
    for (const [name, value] of Object.entries(vars)) this.mark.style.setProperty(`--${name}`, value);
    this.mark.replaceChildren(
      ...(this.anchor
        ? [h(left > 0.7 ? "span.before" : "span", {}, choiceText(Math.max(from, Math.min(to, now())), to))]
        : []),
    );
  }
}
