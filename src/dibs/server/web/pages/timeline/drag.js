// Follows a drag by a mouse, a pen or a finger. A finger that starts by moving up or down scrolls instead.

import { sleep } from "../api.js";
import { now } from "../live.js";
import { toast } from "../parts.js";
import { moved, resized, selected } from "./gestures.js";

const MIN_DRAG_PX = 6;
const EDGE_PX = 12;
const SCROLL_PAUSE_MS = 300;
const SCROLL_PART = 1 / 12;

/** `onChosen` gets what was dragged over, and the booking if the drag began on one of the user's own. */
export function listenToPointer(board, cursor, { wantedRange, change, onChosen }) {
  let press = null;

  /** Returns the lane and the time at the pointer, or the nearest that are within an element. */
  function placeOf({ clientX, clientY }, within) {
    const lanes = [...within.querySelectorAll("[data-lane]")];
    const lane = lanes.findLast((one) => one.getBoundingClientRect().top <= clientY) ?? lanes[0];
    const { left, width } = lane.getBoundingClientRect();
    const part = Math.min(1, Math.max(0, (clientX - left) / width));
    return { lane: cursor.lanes[lane.dataset.lane], time: cursor.range.start + part * cursor.range.length };
  }

  function choiceAt(event) {
    const { booking, edge, field, place } = press;
    const first = { ...place, lane: cursor.current(place.lane) };
    if (!booking) return selected(cursor, first, placeOf(event, field));
    const last = placeOf(event, board);
    // A booking that is dragged straight up or down keeps its time to the second.
    const isStraight = !press.scrolled && Math.abs(event.clientX - press.x) < MIN_DRAG_PX;
    const shiftMs = isStraight ? 0 : last.time - first.time;
    return edge
      ? resized(cursor, booking, edge, shiftMs)
      : moved(cursor, booking, first.lane, last.lane, shiftMs);
  }

  /** Returns 1 if the pointer is at the right edge, -1 if it is at the left with more future there, or 0. */
  function edgeAt({ field, x, event: { clientX } }) {
    const { left, right } = field.getBoundingClientRect();
    if (Math.abs(clientX - x) < MIN_DRAG_PX) return 0;
    if (clientX > right - EDGE_PX) return 1;
    return clientX < left + EDGE_PX && cursor.range.start > now() ? -1 : 0;
  }

  /** Moves the view in steps while one drag rests at an edge. A pointer that only passes moves nothing. */
  async function scrollAtEdges(own) {
    const goesOn = () => press === own && own.field.isConnected && cursor.current(own.place.lane);
    while (goesOn()) {
      const way = edgeAt(own);
      await sleep(SCROLL_PAUSE_MS);
      if (!way || !goesOn() || edgeAt(own) !== way) continue;
      own.scrolled = true;
      await change(wantedRange().moved(way * SCROLL_PART));
      if (goesOn()) cursor.drag(choiceAt(own.event));
    }
  }

  function end(chosen) {
    const { dragging, booking } = press ?? {};
    press = null;
    if (dragging && chosen && cursor.dragged) onChosen(cursor.dragged, booking);
    else if (dragging) cursor.clear();
  }

  board.addEventListener("pointerdown", (event) => {
    const field = event.target.closest(".field-of-time");
    if (!field || event.button !== 0 || !event.isPrimary) return;
    const id = event.target.closest("[data-booking]")?.dataset.booking;
    const booking = id && cursor.lanes.flatMap((lane) => lane.bars).find((bar) => bar.id === id);
    const [{ edge }, place] = [event.target.dataset, placeOf(event, field)];
    press = { field, booking, edge, place, x: event.clientX, y: event.clientY, dragging: false };
  });
  board.addEventListener("pointermove", (event) => {
    if (!press || !event.isPrimary) return;
    if (!event.buttons || !press.field.isConnected || !cursor.current(press.place.lane)) return end(false);
    press.event = event;
    if (!press.dragging) {
      const down = event.pointerType === "touch" ? 0 : event.clientY - press.y;
      if (Math.hypot(event.clientX - press.x, down) < MIN_DRAG_PX) return;
      press.dragging = true;
      board.setPointerCapture(event.pointerId);
      cursor.clear();
      scrollAtEdges(press);
    }
    if (press.booking?.state !== "active" || press.edge) return cursor.drag(choiceAt(event));
    toast("This booking has opened, so it cannot move. Drag its end to make it longer or shorter.");
    end(false);
  });
  board.addEventListener("pointerup", () => end(true));
  board.addEventListener("pointercancel", () => end(false));
  board.addEventListener("keydown", ({ key }) => key === "Escape" && end(false));
}
