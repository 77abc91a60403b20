// Describes a bar in words, and shows the dialog with its details.

import { confirmThen } from "../actions.js";
import { get, post } from "../api.js";
import { h } from "../dom.js";
import { badge, button, dialog, facts, jobLink, userName } from "../parts.js";
import { amounts, between, capital, plural, when } from "../words.js";

export function title(bar) {
  if (bar.kind === "more") return `${bar.members.length} more`;
  if (bar.kind === "closing") return `Given back to ${bar.name}`;
  if (bar.kind === "downtime") return bar.name ? `Downtime: ${bar.name}` : "Downtime";
  if (bar.kind !== "run") return bar.name ?? capital(bar.kind);
  if (bar.name) return bar.count === 1 ? bar.name : `${bar.name} ×${bar.count ?? "many"}`;
  return bar.count ? plural(bar.count, "short run") : "Many runs";
}

export function times(bar) {
  if (bar.start === null) return "when the jobs in its way end; they have no time limit";
  if (bar.to === Infinity)
    return `from ${when(bar.from)}${bar.kind === "closing" ? "" : ", with no time limit"}`;
  return (
    between(bar.from, bar.to) +
    (bar.state === "running" || (bar.kind === "lease" && bar.state === "active") ? " at the latest" : "")
  );
}

const KINDS = {
  run: "Job",
  earmark: "Earmark for",
  lease: "Lease",
  booking: "Booking",
  downtime: "Downtime",
};
const named = (bar) => bar.id && `${KINDS[bar.kind]} ${bar.id}`;

export const describe = (bar) =>
  [title(bar), named(bar), bar.user, bar.state, bar.granted && amounts(bar.granted), times(bar)]
    .filter(Boolean)
    .join(" · ");

const isJob = (bar) => bar.id && (bar.kind === "run" || (bar.kind === "earmark" && bar.state === "queued"));

async function cancelBooking({ id, kind }, only) {
  const { state, note } = await post(`/bookings/${id}/cancel`, { only });
  return state === "cancelling" ? `Cancelling ${kind} ${id}: ${note}.` : `Cancelled ${kind} ${id}.`;
}

/**
 * Cancels only this occurrence. A multi-site booking can only be cancelled whole, which is more than the
 * user confirmed.
 */
async function cancelOne(bar) {
  try {
    return await cancelBooking(bar, true);
  } catch (error) {
    if (error.status !== 400) throw error;
    const { parts } = await get(`/bookings/${bar.id}`);
    if (parts.length === 1) return cancelBooking(bar, false);
    const rest = parts.length
      ? `This booking holds capacity at ${parts.map((part) => part.site).join(", ")}`
      : "This booking is a step of a workflow across sites";
    const text = `${rest}, and cannot be cancelled in part.`;
    confirmThen("Cancel it at every site?", text, "Cancel all of it", () => cancelBooking(bar, false));
    return "";
  }
}

function endAction(bar, me) {
  if (!["tentative", "confirmed", "active"].includes(bar.state) || !me.owns(bar.user)) return null;
  const what = `${bar.kind} ${bar.id}`;
  const release = () => post(`/leases/${bar.id}/release`).then(() => `Released ${what}.`);
  const [verb, end] = bar.kind === "lease" ? ["Release", release] : ["Cancel", () => cancelOne(bar)];
  const label = `${verb} the ${bar.kind}`;
  const text =
    bar.kind === "downtime"
      ? "The worker takes work in that time again."
      : "Its capacity is released, and any jobs that run in it are stopped.";
  return { label, ask: () => confirmThen(`${verb} ${what}?`, text, label, end) };
}

export function showDetails(bar, worker, me) {
  const end = endAction(bar, me);
  const member = (one) => h("li", {}, isJob(one) ? jobLink(one.id, describe(one)) : describe(one));
  const askToEnd = () => {
    box.close();
    return end.ask();
  };
  const box = dialog(
    title(bar),
    facts({
      What: named(bar),
      User: bar.user && userName(bar.user),
      State: bar.state && badge(bar.state),
      Where: worker.name + (bar.devices.length ? `, GPU ${bar.devices.join(", ")}` : ""),
      [bar.count === 1 ? "Holds" : "Each holds"]: bar.granted && amounts(bar.granted),
      When: times(bar),
    }),
    bar.kind === "earmark" &&
      h("p.muted", {}, "Capacity is set aside here so that the job gets its turn. The plan may change."),
    bar.kind === "run" &&
      bar.count !== 1 &&
      h("p.muted", {}, "Several runs are drawn as one. Zooming in may separate them."),
    bar.members.length > 0 && h("ul.members", {}, bar.members.slice(0, 100).map(member)),
    h(
      "div.actions",
      {},
      button("Close", () => box.close(), { autofocus: true }),
      end && button(end.label, askToEnd, { class: "danger" }),
      isJob(bar) && h("a.button.primary", { href: `#/jobs/${bar.id}` }, "Open the job"),
    ),
  );
}
