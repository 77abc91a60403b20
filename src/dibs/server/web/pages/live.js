// Refreshes the open page without overloading the server, and shows a warning when the connection is lost.

import { server, sleep, streamLines } from "./api.js";
import { clock } from "./words.js";

const PAUSE_PER_SERVER_MS = 30; // After a refresh, pause for this many times as long as the server took.
const MIN_PAUSE_MS = 500;
const MAX_PAUSE_MS = 15_000;
const IDLE_MS = 20_000; // The page is refreshed this often even if nothing happens, since its times go stale.
const QUIET_MS = 4000; // A healthy server speaks every two seconds.
const AIMING_MS = 1000; // A table holds still for this long after the pointer or the focus has moved in it.
const MAX_AIMING_MS = 10_000;

let refresh = async () => {};
let stale = false;
let pausedUntil = 0;
let refreshedAt = 0;
let aimedAt = -Infinity;
let skewMs = 0;
let stream = null;
let lostAt = null;
/** How often in a row the stream has broken off, or could not be opened. */
let failures = 0;

/** The server's time, since the browser's clock may be wrong. */
export const now = () => Date.now() + skewMs;

export function follow(action) {
  refresh = action;
  return refreshNow();
}

export async function refreshNow() {
  const began = performance.now();
  const { spentMs } = server;
  stale = false;
  pausedUntil = Infinity;
  try {
    await refresh();
  } catch (error) {
    console.warn(error);
    stale = true;
  }
  refreshedAt = performance.now();
  const pauseMs = Math.max(
    MIN_PAUSE_MS,
    refreshedAt - began,
    PAUSE_PER_SERVER_MS * (server.spentMs - spentMs),
  );
  pausedUntil = refreshedAt + Math.min(MAX_PAUSE_MS, pauseMs);
}

function showOutage(since) {
  const notice = document.getElementById("outage");
  const advice = location.protocol === "http:" ? " Check that dibs ui and the server are running." : "";
  const text = since
    ? `Connection lost at ${clock(since)}, so this page is out of date. Trying again…${advice}`
    : "";
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !since;
  document.body.classList.toggle("stale", Boolean(since));
}

/** Shows or hides the warning. A frozen server keeps its connections open, so its silence counts too. */
function checkConnection() {
  const quietMs = performance.now() - server.heardAt;
  const lost = failures > 1 || quietMs > QUIET_MS;
  if (lostAt && !lost) [stale, pausedUntil] = [true, 0];
  lostAt = lost ? (lostAt ?? now() - quietMs) : null;
  showOutage(lostAt);
}

async function listen(signal) {
  while (!signal.aborted) {
    try {
      for await (const line of streamLines("/changes", {}, signal)) {
        skewMs = Date.parse(line.now) - Date.now();
        [stale, failures] = [true, 0];
      }
    } catch {
      // The loop connects again after a pause.
    }
    if (!signal.aborted) await sleep(Math.min(3000, 300 * 2 ** failures++));
  }
}

/**
 * Listens for changes only in a visible tab, so that a hidden one costs the server nothing and holds none
 * of the browser's six connections.
 */
function listenIfVisible() {
  stream?.abort();
  stream = document.hidden ? null : new AbortController();
  if (!lostAt) server.heardAt = performance.now();
  if (stream) listen(stream.signal);
}

for (const kind of ["pointermove", "pointerdown", "focusin"]) {
  addEventListener(kind, ({ target }) => {
    if (target.closest?.("tbody")) aimedAt = performance.now();
  });
}

let ticker = null;

export function start() {
  document.addEventListener("visibilitychange", listenIfVisible);
  listenIfVisible();
  if (ticker !== null) return;
  ticker = setInterval(() => {
    if (!stream) return;
    checkConnection();
    const moment = performance.now();
    const aiming = moment - aimedAt < AIMING_MS && moment - refreshedAt < MAX_AIMING_MS;
    if (moment >= pausedUntil && !aiming && (stale || moment - refreshedAt > IDLE_MS)) refreshNow();
  }, 100);
}

export function stop() {
  document.removeEventListener("visibilitychange", listenIfVisible);
  stream?.abort();
  [stream, lostAt, failures, refresh] = [null, null, 0, async () => {}];
  showOutage(null);
}
