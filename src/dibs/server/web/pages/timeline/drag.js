// Selects a time range with a mouse, a pen or a finger. A finger that moves up or down scrolls instead.

const MIN_DRAG_PX = 6;

export function listenToPointer(board, cursor, onChosen) {
  let press = null;

  function placeOf({ clientX, clientY }) {
    const lanes = [...press.field.querySelectorAll("[data-lane]")];
    const lane = lanes.findLast((one) => one.getBoundingClientRect().top <= clientY) ?? lanes[0];
    const { left, width } = press.field.getBoundingClientRect();
    const { range } = cursor;
    const part = Math.min(0.9999, Math.max(0, (clientX - left) / width));
    return [Number(lane.dataset.lane), range.snap(range.start + part * range.length, Math.floor)];
  }

  function end(chosen) {
    const dragged = press?.dragging;
    press = null;
    if (dragged && chosen && cursor.head) onChosen(cursor.choice);
    else if (dragged) cursor.clear();
  }

  board.addEventListener("pointerdown", (event) => {
    const field = event.target.closest(".field-of-time");
    if (!field || event.button !== 0 || !event.isPrimary) return;
    press = { field, x: event.clientX, y: event.clientY, dragging: false };
    press.place = placeOf(event);
  });
  board.addEventListener("pointermove", (event) => {
    if (!press?.field.isConnected || !event.isPrimary) return;
    if (!event.buttons) return end(false);
    if (!press.dragging) {
      const down = event.pointerType === "touch" ? 0 : event.clientY - press.y;
      if (Math.hypot(event.clientX - press.x, down) < MIN_DRAG_PX) return;
      press.dragging = true;
      board.setPointerCapture(event.pointerId);
      cursor.moveTo(...press.place);
    }
    cursor.moveTo(...placeOf(event), true);
  });
  board.addEventListener("pointerup", () => end(true));
  board.addEventListener("pointercancel", () => end(false));
  board.addEventListener("keydown", ({ key }) => key === "Escape" && end(false));
}
