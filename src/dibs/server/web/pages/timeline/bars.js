// Draws a bar, with its label wherever there is room for one.

import { h } from "../dom.js";
import { now } from "../live.js";
import { hue } from "../parts.js";
import { clock, when } from "../words.js";
import { describe, isLive, isOver, title } from "./describe.js";
import { endText, minuteAfter } from "./times.js";

const LETTER_PX = 6.4;
const NAME_LETTERS = 10; // A label is moved out of its bar, if that would cut the name shorter than this.
const TWO_LINES_PX = 32;

export const across = (range, from, to) => ({
  left: range.place(from),
  width: range.place(to) - range.place(from),
});

/** Whether the user may drag a bar. An admin changes other people's bookings in their dialogs. */
const isMovable = (bar, me) => bar.kind === "booking" && bar.user === me.user && isLive(bar);

function until(bar, range) {
  if (bar.kind === "earmark") return bar.start ? `starts by ${endText(bar.from)}` : "next";
  if (bar.kind === "overrun") return "may go on";
  if (bar.state === "paused") return bar.to === Infinity ? "paused" : `paused until ${endText(bar.to)}`;
  if (bar.state === "preparing") return "preparing";
  if (bar.state === "resumes") return `resumes by ${endText(bar.from)}`;
  if (bar.to <= now() || !["run", "lease", "booking"].includes(bar.kind)) return null;
  if (bar.to === Infinity) return "no limit";
  // The axis gives the day of a time that is in view.
  const end = bar.to <= range.end ? clock(minuteAfter(bar.to)) : endText(bar.to);
  if (bar.from <= now()) return `until ${end}`;
  return `${bar.from >= range.start ? clock(bar.from) : when(bar.from)} – ${end}`;
}

/** Keeps only the end of `until 14:00` or `13:00 – 14:00`. */
const shortened = (time) => time.replace(/^(until|.* –) /, "→");

function label({ bar, height, clearUntil }, { range, widthPx, rowPx }) {
  const words = [
    bar.kind !== "downtime" && bar.user,
    (bar.recurs ? "↻ " : "") + title(bar),
    until(bar, range),
  ];
  const [owner, name, time] = words;
  const [ownerPx, namePx, timePx] = [owner, name.slice(0, NAME_LETTERS), time].map((text) =>
    text ? text.length * LETTER_PX + 5 : 0,
  );
  const [barPx, clearPx] = [across(range, bar.from, bar.to), across(range, bar.to, clearUntil)].map(
    ({ width }) => width * widthPx,
  );
  const twoLines = Boolean(time) && height * rowPx >= TWO_LINES_PX;
  const neededPx = 9 + (twoLines ? Math.max(ownerPx + namePx, timePx) : ownerPx + namePx + timePx);
  let place = "inside";
  if (barPx < neededPx && clearPx > Math.max(barPx, ownerPx + 20)) place = "beside";
  else if (barPx < 38) place = barPx >= 14 && height > 1 ? "upright" : null;
  const isTight = (place === "beside" ? clearPx : barPx) < 9 + timePx + (twoLines ? 0 : ownerPx);
  return (
    place &&
    h(
      "span.words",
      { "data-place": place, "data-two-lines": twoLines, vars: { clear: `${clearPx}px` } },
      owner && h("b", {}, owner),
      h("span", {}, name),
      time && h("small", {}, isTight ? shortened(time) : time),
    )
  );
}

/** The edges that can be dragged. A booking that has opened keeps its start. */
const grips = (bar, range) => [
  bar.state !== "active" && bar.from >= range.start && h("span.grip", { "data-edge": "from" }),
  bar.to <= range.end && h("span.grip", { "data-edge": "to" }),
];

/** `view` has the `range`, the sizes `widthPx` and `rowPx`, the user `me`, and `onOpen`. */
export function drawBar(block, view) {
  const [{ bar, top, height }, { range, me, onOpen }] = [block, view];
  const { left, width } = across(range, bar.from, bar.to);
  const within = (moment) => (width ? Math.min(1, Math.max(0, (range.place(moment) - left) / width)) : 0);
  const strips = bar.members.map((one) =>
    h("i", { vars: { left: within(one.from), width: within(one.to) - within(one.from) } }),
  );
  const [movable, description] = [isMovable(bar, me), describe(bar)];
  return h(
    "button.bar",
    {
      key: `${bar.kind} ${bar.id} ${top}`,
      type: "button",
      tabindex: -1,
      title: description,
      "aria-label": description,
      "data-kind": bar.kind,
      "data-state": bar.state,
      "data-over": isOver(bar),
      "data-nobody": bar.kind === "downtime" || !bar.user,
      "data-endless": bar.to === Infinity,
      "data-booking": movable && bar.id,
      vars: { left, width, top, height, done: within(now()), ...(bar.user && { hue: hue(bar.user) }) },
      onclick: () => onOpen(bar),
    },
    label(block, view),
    bar.kind !== "more" && strips,
    movable && grips(bar, range),
  );
}
