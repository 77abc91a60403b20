// Follows a job's output as it is written. Only the end of the output is ever fetched or kept.

import { isOutage, sleep, streamLines } from "../api.js";
import { h } from "../dom.js";
import { section } from "../parts.js";
import { Screen } from "./screen.js";
import { problem, size } from "../words.js";

const TAIL_BYTES = 64 * 1024;

export function logView(path, signal) {
  const screen = new Screen();
  const pane = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
  const status = h("p.muted");
  let [cursor, attempt, read, following, frame] = [null, null, {}, false, 0];

  function paint() {
    const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 24;
    const selecting = !getSelection().isCollapsed && pane.contains(getSelection().anchorNode);
    frame = 0;
    // Redrawing would move the text under the reader.
    if (selecting || (!atEnd && screen.dropped)) return schedule();
    pane.textContent = screen.lines.join("\n");
    if (atEnd) pane.scrollTop = pane.scrollHeight;
  }

  function schedule() {
    if (!signal.aborted && !frame) frame = setTimeout(paint, 100);
  }

  function addChunk(chunk) {
    const bytes = Uint8Array.from(atob(chunk.data), (letter) => letter.charCodeAt(0));
    const end = Number(chunk.cursor.split("-")[chunk.stream === "stdout" ? 2 : 3]);
    if (chunk.attempt !== attempt) {
      if (chunk.attempt > 1) screen.addNote(`attempt ${chunk.attempt}`);
      [attempt, read] = [chunk.attempt, { stdout: 0, stderr: 0 }];
    }
    const skipped = end - bytes.length - read[chunk.stream];
    if (skipped > 0) screen.addNote(`${size(skipped)} of ${chunk.stream} skipped`);
    if (chunk.note) screen.addNote(chunk.note);
    screen.dropped ||= skipped > 0;
    [read[chunk.stream], cursor] = [end, chunk.cursor];
    screen.write(chunk.stream, bytes);
    status.textContent = screen.dropped ? "This is only the end. dibs logs prints all the output." : "";
    schedule();
  }

  /** Streams the output, and returns true if there is no need to connect again. */
  async function follow() {
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    try {
      const query = { stream: "both", follow: true, tail: TAIL_BYTES, cursor };
      for await (const chunk of streamLines(path, query, AbortSignal.any([signal, hidden.signal]))) {
        if (chunk.end) return true;
        addChunk(chunk);
      }
    } catch (error) {
      if (!isOutage(error)) status.textContent = problem(error);
      return !isOutage(error);
    } finally {
      hidden.abort();
    }
  }

  async function resume() {
    if (following) return;
    following = true;
    while (!signal.aborted && (document.hidden || !(await follow()))) await sleep(1000);
    following = false;
  }

  resume();
  return { root: section("Output", pane, status), resume };
}
