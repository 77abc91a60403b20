// Follows a drag by a mouse, a pen or a finger. A finger that starts by moving up or down scrolls instead.

import { toast } from "../parts.js";
import { moved, resized, selected } from "./gestures.js";

const MIN_DRAG_PX = 6;

/** `onChosen` gets what was dragged over, and the booking if the drag began on one of the user's own. */
export function listenToPointer(board, cursor, onChosen) {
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
    const shiftMs = Math.abs(event.clientX - press.x) < MIN_DRAG_PX ? 0 : last.time - first.time;
    return edge
      ? resized(cursor, booking, edge, shiftMs)
      : moved(cursor, booking, first.lane, last.lane, shiftMs);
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
    if (!press.dragging) {
      const down = event.pointerType === "touch" ? 0 : event.clientY - press.y;
      if (Math.hypot(event.clientX - press.x, down) < MIN_DRAG_PX) return;
      press.dragging = true;
      board.setPointerCapture(event.pointerId);
      cursor.clear();
    }
    if (press.booking?.state !== "active" || press.edge) return cursor.drag(choiceAt(event));
    toast("This booking has opened, so it cannot move. Drag its end to make it longer or shorter.");
    end(false);
  });
  board.addEventListener("pointerup", () => end(true));
  board.addEventListener("pointercancel", () => end(false));
  board.addEventListener("keydown", ({ key }) => key === "Escape" && end(false));
}
