// Signs in, and shows the page that the address names.

import { guardingClicks } from "./actions.js";
import { get, hasKey, isOutage, session, signIn, signOut, sleep } from "./api.js";
import * as live from "./live.js";
import { empty, toast } from "./parts.js";
import { signInPage } from "./signin.js";
import { problem } from "./words.js";

/** Loads each page's code. Loading them all would take longer than the rest of a first draw. */
const PAGES = new Map([
  ["", async () => (await import("./timeline/page.js")).timelinePage],
  ["jobs", async () => (await import("./jobs.js")).jobsPage],
  ["jobs/", async () => (await import("./job/page.js")).jobPage],
  ["workers", async () => (await import("./workers.js")).workersPage],
  ["usage", async () => (await import("./usage/page.js")).usagePage],
  ["quotas", async () => (await import("./admin/quotas.js")).quotasPage],
  ["events", async () => (await import("./admin/events.js")).eventsPage],
  ["peers", async () => (await import("./peers.js")).peersPage],
]);
const main = document.querySelector("main");
const nav = document.querySelector("nav");
const byId = (id) => document.getElementById(id);
let me = null;
let pageLifetime = new AbortController();

/** Where the user was on each page that they have left, by the id of that page's entry in the history. */
const places = new Map();
let entry = null;

function leavePage() {
  places.set(entry, { top: scrollY, link: document.activeElement.getAttribute("href") });
  main.ariaBusy = null;
  pageLifetime.abort();
  pageLifetime = new AbortController();
  for (const box of document.querySelectorAll("dialog")) box.close();
}

/** Returns to where the user was, if they have come back to this page. */
function restorePlace() {
  const { top, link } = places.get(entry) ?? {};
  if (link) main.querySelector(`a[href="${CSS.escape(link)}"]`)?.focus({ preventScroll: true });
  if (places.delete(entry)) scrollTo(0, top);
}

function address() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = path.split("/");
  const loadCode = PAGES.get(id && name === "jobs" ? "jobs/" : name) ?? PAGES.get("");
  return { path, name, id, loadCode, query: Object.fromEntries(new URLSearchParams(search)) };
}

/** A page is `{root, load, draw}`. An answer is drawn only if nothing newer has been asked for. */
async function showPage() {
  leavePage();
  entry = history.state?.entry ?? crypto.randomUUID();
  history.replaceState({ ...history.state, entry }, "");
  const { path, name, id, query, loadCode } = address();
  const { signal } = pageLifetime;
  main.ariaBusy = "true";
  const makePage = await loadCode().catch(console.warn);
  if (signal.aborted) return;
  if (!makePage) {
    main.ariaBusy = null;
    return main.replaceChildren(empty("This page could not be loaded", "Reload to try again."));
  }
  const change = (changes) => {
    const kept = Object.entries(Object.assign(query, changes)).filter(([, value]) => value);
    history.replaceState(history.state, "", `#/${path}${kept.length ? "?" : ""}${new URLSearchParams(kept)}`);
    return live.refreshNow();
  };
  const page = makePage({ id, query, change, me, signal });
  let latestRequest = 0;
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  document.title = `${page.title} · ${me.site} · dibs`;
  main.replaceChildren(page.root);
  await live.follow(async () => {
    const request = ++latestRequest;
    try {
      const answer = await page.load();
      if (request !== latestRequest || signal.aborted) return;
      if (!page.root.isConnected) main.replaceChildren(page.root);
      guardingClicks(() => page.draw(answer));
      main.ariaBusy = null;
      restorePlace();
    } catch (error) {
      if (isOutage(error)) throw error;
      if (request !== latestRequest || signal.aborted) return;
      main.replaceChildren(empty("This cannot be shown", problem(error)));
      main.ariaBusy = null;
    }
  });
  // The other pages are loaded now, so that they still open during an outage or after an upgrade.
  requestAnimationFrame(() => setTimeout(() => Promise.allSettled([...PAGES.values()].map((load) => load()))));
}

function setAccount(who) {
  me = who && {
    ...who,
    admin: who.role === "admin",
    owns: (user) => who.role === "admin" || who.user === user,
  };
  nav.hidden = byId("sign-out").hidden = !me;
  byId("site").textContent = me?.site ?? "";
  byId("user").textContent = me ? me.user + (me.admin ? " (admin)" : "") : "";
}

function askToSignIn(why) {
  leavePage();
  live.stop();
  setAccount(null);
  toast("");
  document.title = "Sign in · dibs";
  main.replaceChildren(signInPage(why, openSession));
}

async function openSession() {
  const code = location.hash.match(/^#code=(.*)/)?.[1];
  let why = "";
  if (code) {
    history.replaceState(null, "", "#/");
    await signIn(code).catch((error) => (why = problem(error)));
  }
  while (hasKey()) {
    try {
      const [who] = await Promise.all([get("/whoami"), address().loadCode().catch(console.warn)]);
      setAccount(who);
      live.start();
      return showPage();
    } catch (error) {
      if (!isOutage(error)) break;
      main.replaceChildren(empty("The server does not answer", "Trying again…"));
      await sleep(2000);
    }
  }
  askToSignIn(why);
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
  localStorage.setItem("dibs-theme", theme);
}

history.scrollRestoration = "manual";
setTheme(localStorage.getItem("dibs-theme") ?? "auto");
byId("theme").onclick = () =>
  setTheme({ auto: "dark", dark: "light" }[document.documentElement.dataset.theme] ?? "auto");
byId("sign-out").onclick = () => {
  signOut();
  askToSignIn("You have signed out.");
};
session.addEventListener("changed", () => {
  askToSignIn("You have signed out in another window.");
  if (hasKey()) openSession();
});
session.addEventListener("ended", () => me && askToSignIn("Your session has ended."));
addEventListener("hashchange", () => {
  if (location.hash.startsWith("#code=")) return openSession();
  if (me) showPage();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
openSession();
