// Calls the public API, and keeps the page's half of the session.

const KEY = "dibs-key";
const SILENCE_MS = 10_000; // A healthy stream sends a line every two seconds.
const ANSWER_MS = 30_000;
const PAUSES_MS = [0, 200, 800, 2000]; // Before each try at sending a change.
const KEY_KEPT_MS = 600_000;
const ONLY_READS = /\/(check|describe|preview|select)$/;

export const session = new EventTarget();
/** The time that the server reports having spent on this page's requests, and when a stream last spoke. */
export const server = { spentMs: 0, heardAt: 0 };
/** This window's copy of the key, so that it never acts as someone who signed in from another window. */
let key = localStorage.getItem(KEY);
let epoch = "unknown";
/** The changes that have had no answer, by their intent. */
const unanswered = new Map();

class ApiError extends Error {
  constructor(status, { code, message, hint }) {
    super(message);
    this.code = code;
    this.status = status;
    this.hint = hint;
  }
}

/** A change was sent, and nobody can tell whether it was made. It has no `status`, since it is no refusal. */
export class UnknownOutcome extends Error {}

async function send(path, { method = "GET", body, signal }) {
  const headers = { [KEY]: key ?? "", "content-type": "application/json" };
  const response = await fetch(path, {
    method,
    headers,
    body: JSON.stringify(body),
    signal,
    cache: "no-store",
  });
  server.spentMs += Number(response.headers.get("server-timing")?.split("dur=")[1] ?? 0);
  epoch = response.headers.get("dibs-epoch") ?? epoch;
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
  if (response.status === 401 && headers[KEY] === key) session.dispatchEvent(new Event("ended"));
  const fromLeader = response.headers.get("dibs-role") === "leader";
  throw Object.assign(new ApiError(response.status, problem), { fromLeader });
}

function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  const pairs = given.flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  return `/v1${path}${pairs.length ? "?" : ""}${new URLSearchParams(pairs)}`;
}

const call = async (method, path, query, body) =>
  (await send(url(path, query), { method, body, signal: AbortSignal.timeout(ANSWER_MS) })).json();

export const get = (path, query) => call("GET", path, query);

/**
 * Sends a change, which the server makes at most once. If the answer is lost, the change is sent again with
 * the same key. If no try is answered this throws an UnknownOutcome, and the next call with the same `intent`
 * counts as one more try. The intent is by default the request itself. A form names its own, as in
 * `{intent: "book"}`, so that editing a field after a lost answer cannot make a second booking.
 */
export async function request(method, path, body, { intent = JSON.stringify([method, path, body]) } = {}) {
  if (!(Date.now() - unanswered.get(intent)?.at < KEY_KEPT_MS))
    unanswered.set(intent, { key: crypto.randomUUID(), epoch, at: Date.now(), tries: 0 });
  const change = unanswered.get(intent);
  for (const pauseMs of PAUSES_MS) {
    if (pauseMs) await sleep(pauseMs);
    try {
      const query = { request_key: change.key, epoch: change.tries++ > 0 && change.epoch };
      const answer = await call(method, path, query, body);
      unanswered.clear(); // This change may have undone an earlier one, which may then be made anew.
      return answer;
    } catch (error) {
      if (isOutage(error) && !error.fromLeader) continue;
      unanswered.delete(intent);
      throw error.code === "outcome-unknown" ? new UnknownOutcome(error.message) : error;
    }
  }
  unanswered.set(intent, change);
  throw new UnknownOutcome("the server does not answer, so this may or may not have been done");
}

export const post = (path, body = {}, options = {}) =>
  ONLY_READS.test(path) ? call("POST", path, {}, body) : request("POST", path, body, options);

export async function* streamLines(path, query, signal) {
  const disconnect = new AbortController();
  let timer = setTimeout(() => disconnect.abort(), SILENCE_MS);
  try {
    const response = await send(url(path, query), { signal: AbortSignal.any([signal, disconnect.signal]) });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    while (true) {
      const { value: block, done } = await reader.read();
      if (done) break;
      server.heardAt = performance.now();
      clearTimeout(timer);
      timer = setTimeout(() => disconnect.abort(), SILENCE_MS);
      const whole = (rest + block).split("\n");
      rest = whole.pop();
      for (const line of whole.filter(Boolean).map((text) => JSON.parse(text))) {
        if (line.error) throw new ApiError(400, line.error);
        yield line;
      }
    }
  } finally {
    clearTimeout(timer);
    disconnect.abort();
  }
}

export const hasKey = () => key !== null;

function useKey(newKey) {
  key = newKey;
  unanswered.clear();
}

let signingOut;

export async function signIn(secret) {
  await signingOut; // Or its answer could delete the new cookie.
  const response = await send("/ui/session", { method: "POST", body: { secret } });
  useKey((await response.json()).key);
  localStorage.setItem(KEY, key);
}

export function signOut() {
  useKey(null);
  localStorage.removeItem(KEY);
  // If this fails, the cookie is still useless without the key.
  signingOut = send("/ui/session", { method: "DELETE" }).catch(() => {});
}

// Another window has signed in or out. A page that the Back button has revived missed the event for that.
for (const kind of ["storage", "pageshow"]) {
  addEventListener(kind, () => {
    if (localStorage.getItem(KEY) === key) return;
    useKey(localStorage.getItem(KEY));
    session.dispatchEvent(new Event("changed"));
  });
}

/** Whether an error means that the server was unreachable, as opposed to having refused the request. */
export const isOutage = (error) => !(error instanceof ApiError) || error.status === 503;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
