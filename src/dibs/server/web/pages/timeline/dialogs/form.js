// The form that makes or changes a booking. Nothing can be sent until the server has checked what it holds.

import { submitOnce } from "../../actions.js";
import { get } from "../../api.js";
import { h, update } from "../../dom.js";
import { now, refreshNow } from "../../live.js";
import { button, dialog, toast } from "../../parts.js";
import { problem } from "../../words.js";
import { SITE } from "../describe.js";
import { Fields } from "./fields.js";
import { asBar, changeOf, draftOf, newBooking } from "./requests.js";
import { judge } from "./verdict.js";

const TYPING_MS = 250;
const RECHECK_MS = 1500;
const CHECKING = { tone: "", headline: "Checking…" };

const startOf = ({ from }) => (from > now() ? from : null);

/** Opens the form for a `place`, which is `{worker, devices, from, to}`. Resolves when the form closes. */
export function showNewBooking(place, timeline) {
  const draft = { ...place, from: startOf(place), gpu: String(place.devices.length) };
  return showForm({ title: "Book", verb: "Book" }, draft, newBooking(timeline.me), timeline);
}

/** Opens the form for a booking, with the place that it has been dragged to, if any. */
export async function showEditing(id, timeline, place) {
  const booking = await get(`/bookings/${id}`).then(asBar, (error) => toast(problem(error)));
  if (!booking) return;
  // A multi-site booking can change only its times.
  const { worker, devices } = booking.parts.length || !place || place.worker === SITE ? booking : place;
  const draft = { ...draftOf(booking), ...place, worker, devices };
  if (draft.from !== booking.from) draft.from = startOf(draft);
  // The lanes are in the worker's order, which may not be the order of the booking's GPUs.
  if (String(draft.devices.toSorted()) === String(booking.devices.toSorted()))
    draft.devices = booking.devices;
  const words = { title: `Change ${booking.kind} ${id}`, verb: "Save", dragged: Boolean(place) };
  return showForm(words, draft, changeOf(booking), timeline);
}

function showForm({ title, verb, dragged }, firstDraft, requests, timeline) {
  const workers = timeline.tracks.map((one) => one.worker);
  const fields = new Fields(firstDraft, workers, requests.booking);
  const answer = h("div.answer", { role: "status" });
  const confirm = h("button.primary", { autofocus: dragged }, verb);
  let [verdict, latestCheck, timer] = [CHECKING, 0, null];
  /** Why the server refused the form as it is, which a later check may not reveal. */
  let refusal = null;

  function show(shown) {
    const { tone, headline, lines = [], offers = [], found } = shown;
    const take = (changes) => () => {
      refusal = null;
      fields.set(changes);
      confirm.focus();
      show(CHECKING);
      checkIn(0);
    };
    verdict = shown;
    answer.dataset.verdict = tone;
    confirm.ariaDisabled = found ? null : "true";
    if (shown !== CHECKING) fields.showDefaults(found?.slots[0]?.granted);
    update(
      answer,
      h("strong", {}, headline),
      [refusal, ...lines].filter(Boolean).map((line) => h("p", {}, line)),
      offers.map(([text, changes]) => button(text, take(changes), { key: text })),
    );
  }

  /** Forgets any check that is under way, and starts another after a pause, or with null none. */
  function checkIn(pauseMs) {
    const thisCheck = ++latestCheck;
    clearTimeout(timer);
    timer = pauseMs === null ? null : setTimeout(check, pauseMs, thisCheck);
  }

  async function check(thisCheck) {
    fields.tick();
    const found = await judge(fields.read(), requests, timeline);
    if (thisCheck !== latestCheck) return;
    show(found);
    checkIn(found.retry ? RECHECK_MS : null);
  }

  function oninput({ target }) {
    if (fields.isName(target) && verdict.found && !requests.booking && !refusal) return;
    refusal = null;
    show(CHECKING);
    checkIn(TYPING_MS);
  }

  async function send() {
    if (!verdict.found) return;
    const { found, sent } = verdict;
    const draft = sent ?? fields.read();
    checkIn(null);
    if (draft.error) return checkIn(0);
    refusal = null;
    show({ tone: "", headline: "Sending…", sent: draft });
    try {
      const [report, booking] = await requests.send(draft, found);
      box.close();
      toast(report);
      timeline.reveal(booking);
    } catch (error) {
      if (!box.open) toast(problem(error));
      else if (error.status) showRefusal(error);
      else showSilence(error, found, draft);
    }
    refreshNow();
  }

  function showRefusal(error) {
    [fields.root.disabled, confirm.textContent] = [false, verb];
    refusal = `This was refused just now. ${problem(error)}`;
    show(CHECKING);
    checkIn(0);
  }

  /** Until the outcome is known, no check can be trusted, and only the same request may be sent. */
  function showSilence(error, found, sent) {
    [fields.root.disabled, confirm.textContent] = [true, "Try again"];
    const lines = [problem(error), "Trying again does not do it twice."];
    show({ tone: "no", headline: "No answer", lines, found, sent });
    setTimeout(() => confirm.focus()); // The form is inert until this attempt has returned.
  }

  const close = button("Close", () => box.close());
  const form = h(
    "form",
    { oninput, onsubmit: submitOnce(send), novalidate: true },
    fields.root,
    answer,
    h("div.actions", {}, close, confirm),
  );
  const box = dialog(title, form);
  timeline.watch(box, () => timer === null && !verdict.sent && checkIn(RECHECK_MS));
  show(CHECKING);
  checkIn(0);
  return new Promise((resolve) => box.addEventListener("close", resolve)).then(() => checkIn(null));
}
