// Runs what a user asks for: once, on the thing that was clicked, and with a report of what came of it.
//
// An action is an async function that sends its change with `post` or `request` of api.js, which make a lost
// answer harmless. It returns the sentence to show, and words that from the server's answer.
//
//   actionButton("Drain", `Drain ${name}`, () => act(drain))
//   actionButton("Cancel", `Cancel job ${id}`, () => confirmThen(title, text, "Cancel the job", cancel))
//   h("form", { onsubmit: submitOnce(save) })

import { h } from "./dom.js";
import { refreshNow } from "./live.js";
import { button, dialog, toast } from "./parts.js";
import { problem } from "./words.js";

const SLOW_MS = 1000;
const SETTLING_MS = 500; // A click this soon after a button took another's place was meant for the other.

const running = new Set();
/** The timers of the buttons that have just taken another's place, by the buttons' names. */
const settling = new Map();
let inDoubleClick = false;

// The second half of a double click would land on whatever the first half has put under the pointer.
addEventListener(
  "click",
  (event) => {
    if (event.detail === 1) inDoubleClick = false;
    if (event.detail < 2 || !inDoubleClick) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
// A key that is held down would press the button that confirms, or the one that undoes.
addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && event.target.matches("button")) event.preventDefault();
});

const actionButtons = () => [...document.querySelectorAll("[data-action]")];

function markButtons() {
  for (const one of actionButtons()) {
    const name = one.dataset.action;
    one.ariaBusy = running.has(name) ? "true" : null;
    one.ariaDisabled = running.has(name) || settling.has(name) ? "true" : null;
  }
}

/**
 * Builds a button that changes something. `name` says what it does and to what, as in "Retry job 12". The
 * button does nothing more until the promise from `onclick` has settled.
 */
export function actionButton(text, name, onclick, more = {}) {
  async function click() {
    inDoubleClick = true;
    if (running.has(name)) return;
    if (settling.has(name)) return toast("The page changed just as you pressed, so nothing was done.");
    running.add(name);
    markButtons();
    try {
      await onclick();
    } finally {
      running.delete(name);
      markButtons();
    }
  }
  return button(text, click, { key: text, "aria-label": name, "data-action": name, ...more });
}

/** Draws a page, and briefly disarms each action button that has taken the place of another. */
export function guardingClicks(draw) {
  const places = () => actionButtons().map((one) => [one.dataset.action, one.getBoundingClientRect()]);
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const before = places();
  draw();
  for (const [name, place] of before.length ? places() : []) {
    if (!before.some(([other, old]) => other !== name && overlap(place, old))) continue;
    clearTimeout(settling.get(name));
    const arm = () => settling.delete(name) && markButtons();
    settling.set(name, setTimeout(arm, SETTLING_MS));
  }
  markButtons();
}

/** Runs an action, shows its result or its error, and refreshes the page. */
export async function act(action) {
  inDoubleClick = true;
  const slow = setTimeout(() => toast("Waiting for the server…"), SLOW_MS);
  const result = await action().catch(problem);
  clearTimeout(slow);
  toast(result);
  await refreshNow();
}

/** Asks before an action. For an action on many things, the title and the verb say how many. */
export async function confirmThen(title, text, verb, action, refusal = "Keep it") {
  inDoubleClick = true;
  const confirmed = await new Promise((resolve) => {
    const answer = (yes) => () => {
      inDoubleClick = true;
      resolve(yes);
      box.close();
    };
    const choices = [button(refusal, answer(false)), button(verb, answer(true), { class: "danger" })];
    const box = dialog(title, h("p", {}, text), h("div.actions", {}, choices));
    box.addEventListener("close", () => resolve(false));
  });
  if (confirmed) await act(action);
}

/** Makes a form's `onsubmit`. The form takes no typing and no clicks until `submit` has finished. */
export const submitOnce = (submit) => async (event) => {
  const [form, focused] = [event.currentTarget, document.activeElement];
  event.preventDefault();
  if (form.inert) return;
  inDoubleClick = form.inert = true;
  try {
    await submit();
  } finally {
    form.inert = false;
    if (form.checkVisibility()) focused.focus();
  }
};
