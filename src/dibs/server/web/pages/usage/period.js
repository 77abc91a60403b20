// A period of whole days in the reader's time zone, as the address holds it and as the reader chooses it.
// The address has either `period`, which names a preset, or `from` and `to`, both of which are included.

import { h } from "../dom.js";
import { now } from "../live.js";
import { field, toast } from "../parts.js";

const [EARLIEST, LATEST] = ["1971-01-01", "2099-12-31"];
const OWN_DATES = "dates";
/** Each preset has a title, and gives its first and last day from today's year, month and day. */
const PRESETS = new Map([
  ["today", ["Today", (y, m, d) => [new Date(y, m, d), new Date(y, m, d)]]],
  ["7-days", ["Last 7 days", (y, m, d) => [new Date(y, m, d - 6), new Date(y, m, d)]]],
  ["30-days", ["Last 30 days", (y, m, d) => [new Date(y, m, d - 29), new Date(y, m, d)]]],
  ["this-month", ["This month", (y, m) => [new Date(y, m, 1), new Date(y, m + 1, 0)]]],
  ["last-month", ["Last month", (y, m) => [new Date(y, m - 1, 1), new Date(y, m, 0)]]],
  ["this-year", ["This year", (y) => [new Date(y, 0, 1), new Date(y, 11, 31)]]],
  ["last-year", ["Last year", (y) => [new Date(y - 1, 0, 1), new Date(y - 1, 11, 31)]]],
  ["all", ["All time", () => []]],
]);
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "long" });

const partsOf = (date) => [date.getFullYear(), date.getMonth(), date.getDate()];
const written = (date) => (date ? new Date(Date.UTC(...partsOf(date))).toISOString().slice(0, 10) : "");

/** Returns the moment at which a day begins, or at which a later day does. */
function startOf(text, daysLater = 0) {
  const [year, month, day] = text.split("-").map(Number);
  return new Date(year, month - 1, day + daysLater);
}

const isDate = (text) =>
  /^\d{4}-\d\d-\d\d$/.test(text) && text >= EARLIEST && text <= LATEST && written(startOf(text)) === text;

function fault(from, to) {
  const wrong = [from, to].find((text) => text && !isDate(text));
  if (wrong) return `The address has “${wrong}”, which is not a date from 1971 to 2099.`;
  if (from && to && from > to) return "The last day is before the first.";
  return from && startOf(from) > now() ? "The period has not begun." : null;
}

function inWords(from, to) {
  if (from && to) return dates.formatRange(startOf(from), startOf(to));
  if (from) return `Since ${dates.format(startOf(from))}`;
  return to ? `Up to and including ${dates.format(startOf(to))}` : "All time";
}

/** Reads the period from an address. It has either a `fault`, or `words` and the API's `bounds`. */
export function periodOf(query, usualPreset) {
  const preset = query.from || query.to ? OWN_DATES : query.period || usualPreset;
  if (preset !== OWN_DATES && !PRESETS.has(preset))
    return { preset: OWN_DATES, from: "", to: "", fault: `There is no period called “${preset}”.` };
  const days = PRESETS.get(preset)?.[1](...partsOf(new Date(now())));
  const [from = "", to = ""] = days ? days.map(written) : [query.from, query.to];
  const period = { preset, from, to, fault: fault(from, to) };
  if (period.fault) return period;
  const bounds = { since: from && startOf(from).toISOString(), until: to && startOf(to, 1).toISOString() };
  return { ...period, bounds, words: inWords(from, to) };
}

/** Builds the fields that choose a period. `onChoice` gets the changes to the address. */
export function periodFields(query, usualPreset, onChoice) {
  const titles = [...[...PRESETS].map(([value, [title]]) => [value, title]), [OWN_DATES, "Other dates"]];
  const presets = h(
    "select",
    { onchange: () => choose(presets.value) },
    titles.map(([value, title]) => h("option", { value }, title)),
  );
  const [from, to] = [dateInput(), dateInput()];

  function dateInput() {
    // A date that is half typed has an empty value, which must not be taken for "no limit".
    const onchange = ({ target }) => target.validity.valid && choose(OWN_DATES);
    const onblur = ({ target }) => {
      const period = periodOf(query, usualPreset);
      if (target.validity.valid) {
        if (target.value !== period[target === from ? "from" : "to"]) choose(OWN_DATES);
      } else {
        toast("That is not a whole date from 1971 to 2099, so the period has not changed.");
        show();
      }
    };
    return h("input", { type: "date", min: EARLIEST, max: LATEST, onchange, onblur });
  }

  function choose(preset) {
    const own = preset === OWN_DATES && (from.value || to.value);
    const period = own ? "" : preset === OWN_DATES ? "all" : preset;
    onChoice({ period, from: own && from.value, to: own && to.value });
    if (preset === OWN_DATES) presets.value = preset;
    else show();
  }

  function show() {
    const period = periodOf(query, usualPreset);
    [presets.value, from.value, to.value] = [period.preset, period.from, period.to];
  }

  show();
  return [field("Period", presets), field("First day", from), field("Last day", to)];
}
