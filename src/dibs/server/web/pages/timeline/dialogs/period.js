// The booking form's fields From, Until and For, each of which follows the other two.

import { h } from "../../dom.js";
import { now } from "../../live.js";
import { field } from "../../parts.js";
import { fieldValue, lengthText, minuteAfter, minuteBefore, parseLength } from "../times.js";

const LATEST = "9999-01-01T00:00";

export class PeriodFields {
  // The times are kept here, because a field can hold neither seconds nor an hour that comes twice.
  #from;
  #to;
  #lengthMs;
  #fixedStart;
  #at = h("input", { type: "datetime-local", max: LATEST, oninput: () => this.#moved() });
  #until = h("input", { type: "datetime-local", max: LATEST, oninput: () => this.#ended() });
  #length = h("input", { autocomplete: "off", maxlength: 40, oninput: () => this.#lengthened() });
  root = h(
    "div.period",
    {},
    field("From", this.#at),
    field("Until", this.#until),
    field("For", this.#length),
  );

  /** `fixedStart` is for a booking that has opened. A `from` of null follows the clock. */
  constructor(period, fixedStart) {
    this.#fixedStart = this.#at.disabled = fixedStart;
    this.set(period);
  }

  set({ from = this.#from, to = this.#to }) {
    [this.#from, this.#to] = [from, to];
    this.#show(null);
  }

  get #start() {
    return this.#from ?? minuteBefore(now());
  }

  /** Lets a start of "now" follow the clock. */
  tick() {
    if (this.#from === null) this.#show(document.activeElement === this.#at ? null : document.activeElement);
  }

  /** Fills the fields, apart from the one that is being typed in. */
  #show(typed) {
    const isValid = this.#to > this.#start && this.#to < Date.parse(LATEST);
    if (isValid) this.#lengthMs = this.#to - this.#start;
    const write = (input, value) => {
      if (input !== typed && input.value !== value) input.value = value;
    };
    if (!Number.isNaN(this.#from)) write(this.#at, fieldValue(this.#start));
    if (isValid) write(this.#until, fieldValue(minuteAfter(this.#to)));
    if (isValid) write(this.#length, lengthText(this.#lengthMs));
  }

  /** Returns the period, and an `error` if it is not one. */
  read() {
    const isNow = !this.#fixedStart && this.#start <= now() && this.#start >= minuteBefore(now());
    return { from: isNow ? null : this.#from, to: this.#to, error: this.#error() };
  }

  #error() {
    const skipped = (input, moment) => fieldValue(moment) !== input.value;
    if (Number.isNaN(this.#from)) return "Give a start.";
    if (!this.#fixedStart && this.#start < minuteBefore(now())) return "The start has passed.";
    if (Number.isNaN(parseLength(this.#length.value))) return "Write the length as 90m, 4h or 1d 12h.";
    if (Number.isNaN(this.#to)) return "Give an end.";
    if (this.#to <= this.#start) return "The end must be after the start.";
    if (this.#to <= now()) return "The end has passed.";
    if (!(this.#to < Date.parse(LATEST))) return "The end is too far away.";
    if ((this.#from && skipped(this.#at, this.#from)) || skipped(this.#until, minuteAfter(this.#to)))
      return "The clocks skip that time.";
    return null;
  }

  #moved() {
    const from = Date.parse(this.#at.value);
    this.#from = from === minuteBefore(now()) ? null : from;
    if (!Number.isNaN(from)) this.#to = from + this.#lengthMs;
    this.#show(this.#at);
  }

  #ended() {
    this.#to = Date.parse(this.#until.value);
    this.#show(this.#until);
  }

  #lengthened() {
    this.#to = this.#start + parseLength(this.#length.value);
    this.#show(this.#length);
  }
}
