// Calls the public API, and keeps the page's half of the session.

const KEY = "dibs-key";
const SILENCE_MS = 10_000; // A healthy stream sends a line every two seconds.

export const session = new EventTarget();
/** The total time that the server reports having spent on this page's requests. */
export const server = { spentMs: 0 };

export class ApiError extends Error {
  constructor(status, { message, hint }) {
    super(message);
    this.status = status;
    this.hint = hint;
  }
}

async function send(path, { method = "GET", body, signal }) {
  const headers = { [KEY]: localStorage.getItem(KEY) ?? "", "content-type": "application/json" };
  const response = await fetch(path, {
    method,
    headers,
    body: JSON.stringify(body),
    signal,
    cache: "no-store",
  });
  server.spentMs += Number(response.headers.get("server-timing")?.split("dur=")[1] ?? 0);
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
  if (response.status === 401) session.dispatchEvent(new Event("ended"));
  throw new ApiError(response.status, problem);
}

function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  const pairs = given.flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  return `/v1${path}${pairs.length ? "?" : ""}${new URLSearchParams(pairs)}`;
}

export const get = async (path, query) =>
  (await send(url(path, query), { signal: AbortSignal.timeout(3 * SILENCE_MS) })).json();

export const post = async (path, body = {}) => (await send(url(path), { method: "POST", body })).json();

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

export const hasKey = () => localStorage.getItem(KEY) !== null;

export async function signIn(secret) {
  const response = await send("/ui/session", { method: "POST", body: { secret } });
  localStorage.setItem(KEY, (await response.json()).key);
}

export async function signOut() {
  localStorage.removeItem(KEY);
  await send("/ui/session", { method: "DELETE" }).catch(() => {}); // Without the key the cookie is useless.
}

/** Whether an error means that the server was unreachable, as opposed to having refused the request. */
export const isOutage = (error) => !(error instanceof ApiError) || error.status === 503;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
