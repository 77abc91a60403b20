// Works out the lanes and the time that a drag chooses, as `{lanes, from, to}`.

import { now } from "../live.js";

/** Rounds a time to the nearest step of the range, or to the present if that is nearer. */
function nearest(range, moment) {
  const step = range.snap(moment);
  return Math.abs(now() - moment) < Math.abs(step - moment) ? now() : step;
}

const lanesOf = (cursor, worker, devices) =>
  cursor.lanes.filter(
    (lane) =>
      lane.worker.name === worker && (lane.device ? devices.includes(lane.device.id) : !devices.length),
  );

/** A drag across the timeline, between two places that are each `{lane, time}`. */
export function selected({ range, lanesBetween }, first, last) {
  const [early, late] = [Math.min(first.time, last.time), Math.max(first.time, last.time)];
  const [from, to] = [nearest(range, early), range.snap(late)];
  const lanes = lanesBetween(first.lane, last.lane);
  if (to > from) return { lanes, from, to };
  const step = range.snap((early + late) / 2, Math.floor);
  return { lanes, from: step, to: step + range.snapMs };
}

/** A drag of a booking's edge, which is `from` or `to`. At least a part of a step stays. */
export function resized(cursor, booking, edge, shiftMs) {
  const { range } = cursor;
  let { from, to } = booking;
  if (shiftMs && edge === "to")
    to = Math.max(range.snap(to + shiftMs), range.snap(Math.max(from, now()) + 1, Math.ceil));
  if (shiftMs && edge === "from")
    from = Math.max(now(), Math.min(nearest(range, from + shiftMs), range.snap(to - 1, Math.floor)));
  return { lanes: lanesOf(cursor, booking.worker, booking.devices), from, to };
}

/** Returns the GPUs of the target's worker that lie as the booking's do, or null if it has too few. */
function shiftedGpus(booking, grabbed, target) {
  const indexOf = ({ worker }, id) => worker.devices.findIndex((device) => device.id === id);
  const { devices } = target.worker;
  const indices = booking.devices.map((id) => indexOf(grabbed, id));
  if (!indices.length) return [];
  const [least, most] = [-Math.min(...indices), devices.length - 1 - Math.max(...indices)];
  const wanted = target.device
    ? indexOf(target, target.device.id) - indexOf(grabbed, grabbed.device?.id)
    : most;
  return least <= most
    ? indices.map((index) => devices[index + Math.max(least, Math.min(most, wanted))].id)
    : null;
}

/** A drag of a whole booking from one lane to another. At a peer or among the site's resources, only the time changes. */
export function moved(cursor, booking, grabbed, target, shiftMs) {
  const from = shiftMs ? Math.max(now(), nearest(cursor.range, booking.from + shiftMs)) : booking.from;
  const stays = [grabbed, target].some((lane) => ["peer", "site"].includes(lane.worker.state));
  const gpus = !stays && shiftedGpus(booking, grabbed, target);
  const lanes = gpus
    ? lanesOf(cursor, target.worker.name, gpus)
    : lanesOf(cursor, booking.worker, booking.devices);
  return { lanes, from, to: from + booking.to - booking.from };
}
