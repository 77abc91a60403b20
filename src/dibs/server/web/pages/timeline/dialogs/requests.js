// Turns the booking form's draft into requests, for a new booking or for a change to one.
//
// A draft has `worker` (null for any), `devices`, the times `from` (null for now) and `to`, and the texts `gpu`,
// `cpu`, `mem`, `resource` and `name`. A new booking's has `repeat` and `lastDay` too, and a change's has `series`.

import { get, post, request } from "../../api.js";
import { now } from "../../live.js";
import { isNamedSize, MINUTE, plural, sentence } from "../../words.js";
import { placeText, SITE } from "../describe.js";
import { periodText } from "../times.js";

const BUILT_IN = ["cpu", "gpu", "mem", "mem_peak", "disk"];
const UNITS = { TiB: 2 ** 40, TB: 1e12, GiB: 2 ** 30, GB: 1e9, MiB: 2 ** 20, B: 1 };
const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const iso = (moment) => new Date(moment).toISOString();

/** Gives a booking from the API the fields of a bar. */
export const asBar = (booking) => ({
  ...booking,
  worker: booking.workers[0],
  from: Date.parse(booking.start),
  to: Date.parse(booking.end),
  members: [],
});

/** Reads a text such as `licence=1, scratch=2T` as amounts by name, or gives null if it has another form. */
export function parseResources(text = "") {
  const pairs = text.split(/,\s*(?=[A-Za-z])/).filter(Boolean).map((part) => part.split("=").map((side) => side.trim()));
  const isValid = pairs.every((pair) => pair.length === 2) && new Map(pairs).size === pairs.length;
  return isValid ? Object.fromEntries(pairs) : null;
}

function resourceText(granted) {
  const unit = (value) => Object.keys(UNITS).find((one) => value % UNITS[one] === 0);
  const exact = (value) => (isNamedSize(value) ? value / UNITS[unit(value)] + unit(value) : value);
  const named = Object.entries(granted).filter(([name]) => !BUILT_IN.includes(name));
  return named.map(([name, value]) => `${name}=${exact(value)}`).join(", ");
}

function report(verb, { bookings, confirmed, warnings }) {
  const [{ id, kind, worker, devices, from, to }, ...later] = bookings.map(asBar);
  const rest = later.length && later[0].recurs ? `, with ${plural(later.length, "later booking")}` : "";
  const done = `${verb} ${kind} ${id}: ${placeText(worker, devices)}, ${periodText(from, to)}${rest}.`;
  return confirmed ? done : `${done} ${sentence(warnings[0])}`;
}

function cron({ from, repeat }) {
  const start = new Date(from);
  const days = { daily: "*", weekdays: "1-5", weekly: start.getDay() }[repeat];
  return `${start.getMinutes()} ${start.getHours()} * * ${days}`;
}

function spec(draft, asap = false) {
  const [worker, site] = draft.worker?.split("/").reverse() ?? [];
  const minutes = Math.ceil((draft.to - (draft.from ?? now())) / MINUTE);
  const resource = parseResources(draft.resource);
  const onWorker = {
    gpu: draft.gpu || (draft.resource ? 0 : undefined),
    device: draft.devices.join(",") || undefined,
    cpu: draft.cpu || undefined,
    mem: draft.mem || undefined,
    require: worker ? [`name=${worker}`] : [],
  };
  return {
    needs: { resource, ...(worker !== SITE && onWorker) },
    share: true,
    site: site ? [site] : [],
    at: draft.from === null ? undefined : iso(draft.from),
    ...(asap || draft.repeat ? { for: `${minutes}m`, asap } : { until: iso(draft.to) }),
    ...(draft.repeat && { cron: cron(draft), repeat_until: draft.lastDay }),
    name: draft.name || undefined,
    timezone,
  };
}

export function newBooking(me) {
  const intent = crypto.randomUUID();

  /** Looks for what an unanswered request has booked, since a server that has restarted cannot say. */
  async function findMade(slot, error) {
    const same = (one) =>
      [one.workers[0], one.end, one.devices].join() === [slot.worker, slot.end, slot.devices].join();
    const own = error.status ? [] : await get("/bookings", { user: me.user }).catch(() => []);
    if (!own.some(same)) throw error;
    return { bookings: [own.findLast(same)], confirmed: true };
  }

  return {
    check: (draft) => post("/bookings/check", spec(draft)),
    checkEarliest: (draft) => post("/bookings/check", spec(draft, true)),
    /** Books the very CPUs and memory that the check has shown. */
    async send(draft, { slots: [slot] }) {
      const { cpu, mem } = slot.granted;
      const body = { ...spec({ ...draft, cpu, mem: mem && `${mem}B` }), share: false };
      const booked = await post("/bookings", body, { intent }).catch((error) => findMade(slot, error));
      return [report("Made", booked), asBar(booked.bookings[0])];
    },
  };
}

export const draftOf = ({ worker, devices, from, to, granted, name }) => ({
  worker,
  devices,
  from,
  to,
  gpu: String(granted.gpu),
  cpu: String(granted.cpu),
  mem: `${Number((granted.mem / 2 ** 30).toFixed(3))}GiB`,
  resource: resourceText(granted),
  name: name ?? "",
  series: false,
});

/** Only what the user has changed is sent, so that the rest keeps its exact value. */
export function changeOf(booking) {
  const before = draftOf(booking);
  const differs = (draft, name) => String(draft[name]) !== String(before[name]);

  function changes(draft) {
    const given = (name, value) => (differs(draft, name) ? value : undefined);
    const placed = ["worker", "devices", "gpu"].some((name) => differs(draft, name));
    const dropped = Object.keys(parseResources(before.resource)).map((name) => [name, 0]);
    return {
      at: given("from", draft.from === null ? "now" : iso(draft.from)),
      until: given("to", iso(draft.to)),
      needs: {
        gpu: placed && !draft.devices.length ? draft.gpu || 0 : given("gpu", draft.gpu || undefined),
        device: (placed && draft.devices.join(",")) || undefined,
        cpu: given("cpu", draft.cpu || undefined),
        mem: given("mem", draft.mem || undefined),
        resource: given("resource", { ...Object.fromEntries(dropped), ...parseResources(draft.resource) }),
        require: given("worker", [`name=${draft.worker}`]),
      },
      name: given("name", draft.name),
      series: draft.series,
      timezone,
    };
  }

  return {
    booking,
    isUnchanged: (draft) => !Object.keys(before).some((name) => name !== "series" && differs(draft, name)),
    check: (draft) => post(`/bookings/${booking.id}/check`, changes(draft)),
    async send(draft) {
      const booked = await request("PATCH", `/bookings/${booking.id}`, changes(draft));
      // A multi-site booking is answered with all its parts.
      const bookings = booked.bookings.toSorted(
        (one, other) => (other.id === booking.id) - (one.id === booking.id),
      );
      return [report("Changed", { ...booked, bookings }), asBar(bookings[0])];
    },
  };
}
