// Asks the server about a draft, and words its answer: what the booking would hold, or who is in the way.
//
// A verdict has a `tone` ("yes", "no" or ""), a `headline` and some `lines`. It has `found`, the server's
// answer, if the draft may be sent, and otherwise it may have `offers`, each `[text, changes to the draft]`.

import { isOutage } from "../../api.js";
import { now } from "../../live.js";
import { advice, amounts, capital, plural, problem, sentence, dateText } from "../../words.js";
import { named, placeText } from "../describe.js";
import { endText, minuteAfter, periodText } from "../times.js";

const HOLDERS_NAMED = 4;
const TRIES_AT_A_WHOLE_MINUTE = 4;

/** A warning may end with a command for a terminal. */
const warningText = (text) => advice(text) || sentence(text);
const slotPeriod = ({ start, end }) => periodText(Date.parse(start), Date.parse(end));

function holderText({ id, kind, name, user, start, end }, me) {
  const [from, to] = [Date.parse(start), Date.parse(end)];
  const whose = user === me.user ? "Your" : `${user}'s`;
  const what = `${kind === "earmark" ? "waiting job" : kind} ${id}${name ? ` (${name})` : ""}`;
  if (kind === "earmark") return `${whose} ${what} goes first${start ? `, by ${endText(from)}` : ""}.`;
  const holder = kind === "downtime" ? capital(what) : `${whose} ${what}`;
  if (!end) return `${holder} has it, with no time limit.`;
  return `${holder} has it ${from > now() ? `from ${periodText(from, to, "until")}` : `until ${endText(to)}`}.`;
}

/** Names the work that is drawn on a slot's GPUs, and that a booking may push aside. */
function givingWay({ worker, devices, start, end }, { tracks }) {
  const bars = tracks.find((one) => one.worker.name === worker)?.bars ?? [];
  const inTheWay = (bar) =>
    ["run", "overrun", "lease", "earmark"].includes(bar.kind) &&
    !bar.inside &&
    bar.granted.gpu >= 1 &&
    bar.devices.some((id) => devices.includes(id)) &&
    bar.from < Date.parse(end) &&
    bar.to > Math.max(now(), Date.parse(start));
  const names = new Set(bars.filter(inTheWay).map((bar) => `${named(bar)} (${bar.user}) gives way to it.`));
  return [...names].slice(0, HOLDERS_NAMED);
}

function available(found, timeline) {
  const { slots, warnings } = found;
  const [slot] = slots;
  const lines = [
    `${slotPeriod(slot)} on ${placeText(slot.worker, slot.devices)}.`,
    `It holds ${amounts(slot.granted)}.`,
    slots.length > 1 &&
      `${plural(slots.length, "booking")}, the last on ${dateText(Date.parse(slots.at(-1).start))}.`,
    ...givingWay(slot, timeline),
    ...warnings.map(warningText),
  ];
  return { tone: "yes", headline: "Available", lines, found };
}

async function otherPlace(draft, requests) {
  const looser = [
    draft.devices.length > 0 && { devices: [] },
    draft.worker && !requests.booking && { devices: [], worker: null },
  ];
  for (const changes of looser.filter(Boolean)) {
    const [slot] = (await requests.check({ ...draft, ...changes })).slots;
    // The occurrences of a series may have been given different GPUs.
    const place =
      slot && (draft.repeat || draft.series ? changes : { worker: slot.worker, devices: slot.devices });
    if (slot)
      return [`Use ${placeText(slot.worker, slot.devices)} at that time`, { worker: draft.worker, ...place }];
  }
}

/** Finds the earliest slot that starts at a whole minute, since the form shows no seconds. */
async function earliestSlot(draft, requests) {
  if (draft.repeat || requests.booking) return;
  const lengthMs = minuteAfter(draft.to - (draft.from ?? now()));
  for (let { from } = draft, tries = 0; tries < TRIES_AT_A_WHOLE_MINUTE; tries++) {
    const found = await requests.checkEarliest({ ...draft, from, to: from ? from + lengthMs : draft.to });
    if (!found.available) return;
    from = minuteAfter(Date.parse(found.start));
    if (from === Date.parse(found.start))
      return [`Use the earliest slot: ${periodText(from, from + lengthMs)}`, { from, to: from + lengthMs }];
  }
}

async function refused({ available, holders, warnings }, draft, requests, me) {
  const more = holders.length - HOLDERS_NAMED;
  const lines = holders.length
    ? [...holders.slice(0, HOLDERS_NAMED).map((one) => holderText(one, me)), more > 0 && `And ${more} more.`]
    : warnings.map(warningText);
  // An offer is only a help, so the verdict stands even if the search for one fails.
  const searches = [otherPlace, earliestSlot].map((search) => search(draft, requests).catch(() => null));
  const headline = holders.length ? "Taken" : available === null ? "Unknown" : "Not available";
  return { tone: "no", headline, lines, offers: (await Promise.all(searches)).filter(Boolean) };
}

export async function judge(draft, requests, timeline) {
  if (draft.error) return { tone: "no", headline: draft.error };
  if (requests.isUnchanged?.(draft)) return { tone: "", headline: "Nothing has been changed" };
  try {
    const found = await requests.check(draft);
    if (found.available) return available(found, timeline);
    if (requests.booking && found.available === null)
      return {
        tone: "",
        headline: "Not known until you save",
        lines: found.warnings.map(warningText),
        found,
      };
    return await refused(found, draft, requests, timeline.me);
  } catch (error) {
    if (isOutage(error))
      return { tone: "", headline: "The server does not answer. Trying again…", retry: true };
    return { tone: "no", headline: "This cannot be booked", lines: [problem(error)] };
  }
}
