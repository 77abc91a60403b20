// Cancels bookings and releases leases, after saying which jobs end with them.

import { confirmThen } from "../../actions.js";
import { get, post } from "../../api.js";
import { number, plural } from "../../words.js";

const JOBS_NAMED = 8;

/** Names the jobs that were submitted to some claims, and those that only use a bar's spare capacity. */
async function jobsText(claims, bar) {
  const own = claims.flatMap((claim) => claim.jobs);
  const running = bar.members.filter((one) => ["preparing", "running"].includes(one.state)).map((one) => one.id.split(".")[0]);
  const others = [...new Set(running)].filter((id) => !own.includes(id));
  async function listed(ids) {
    const jobs = await post("/jobs/describe", { ids: ids.slice(0, JOBS_NAMED) });
    const more = ids.length > JOBS_NAMED ? [`and ${number(ids.length - JOBS_NAMED)} more`] : [];
    return [...jobs.map(({ id, name, state }) => `${id} ${name} (${state})`), ...more].join(", ");
  }
  return [
    own.length > 0 && `This ends ${plural(own.length, "job")}: ${await listed(own)}.`,
    others.length > 0 &&
      `This may stop and requeue ${plural(others.length, "job")}: ${await listed(others)}.`,
  ].filter(Boolean);
}

async function cancel({ id, kind }, options, later = 0) {
  const { state, note } = await post(`/bookings/${id}/cancel`, options);
  const rest = plural(later, "later one");
  if (state === "cancelling") return `Cancelling ${kind} ${id}: ${note}.`;
  if (state === "cancelled") return `Cancelled ${kind} ${id}${later ? ` and ${rest}` : ""}.`;
  return `The ${kind} had already ended.${later ? ` Cancelled ${rest}.` : ""}`;
}

/** A step of a workflow across sites can only be cancelled with the rest, which needs another question. */
async function cancelOnly(booking) {
  try {
    return await cancel(booking, { only: true });
  } catch (error) {
    if (error.status !== 400) throw error;
    const text = "This booking is a step of a workflow across sites, and cannot be cancelled in part.";
    confirmThen("Cancel it at every site?", text, "Cancel all of it", () => cancel(booking, {}));
    return "";
  }
}

export async function askToCancel(bar) {
  const booking = await get(`/bookings/${bar.id}`);
  const { id, kind, parts } = booking;
  const jobs = await jobsText([booking], bar);
  if (parts.length > 1) {
    const sites = `This booking holds capacity at ${parts.map((part) => part.site).join(", ")}`;
    const text = [`${sites}, and cannot be cancelled in part.`, ...jobs].join(" ");
    return confirmThen("Cancel it at every site?", text, "Cancel all of it", () => cancel(booking, {}));
  }
  const freed =
    kind === "downtime" ? "The worker takes work in that time again." : "Its capacity is released.";
  const text = [freed, booking.recurs && "The rest of its series stays.", ...jobs].filter(Boolean).join(" ");
  const action = () => (parts.length ? cancel(booking, {}) : cancelOnly(booking));
  return confirmThen(`Cancel ${kind} ${id}?`, text, `Cancel the ${kind}`, action);
}

export async function askToCancelSeries(bar) {
  const booking = await get(`/bookings/${bar.id}`);
  const later = (await get("/bookings", { series: booking.series })).filter((one) => +one.id > +bar.id);
  const jobs = await jobsText([booking, ...later], bar);
  const count = plural(later.length + 1, booking.kind);
  const text = [`This one and ${plural(later.length, "later one")} are cancelled.`, ...jobs].join(" ");
  const action = () => cancel(booking, { series: true }, later.length);
  return confirmThen(`Cancel ${count}?`, text, `Cancel ${count}`, action);
}

export async function askToRelease(bar) {
  const text = ["Its capacity is released.", ...(await jobsText([await get(`/leases/${bar.id}`)], bar))];
  async function release() {
    const { state } = await post(`/leases/${bar.id}/release`);
    return state === "released" ? `Released lease ${bar.id}.` : `Lease ${bar.id} had already ended.`;
  }
  return confirmThen(`Release lease ${bar.id}?`, text.join(" "), "Release the lease", release);
}
