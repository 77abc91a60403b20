// The attempts of a task, of which the reader chooses the one whose use and output are shown.

import { h } from "../dom.js";
import { button, ranFor, section, table } from "../parts.js";
import { exactly, number, size } from "../words.js";
import { outcome } from "./summary.js";

const LISTED = 10;

/** Returns the number of the latest attempt, or 0. An attempt that is still preparing is not listed yet. */
export const latestAttempt = (job) => (job.attempts.at(-1)?.number ?? 0) + (job.state === "preparing");

export function attemptList(job, shown, choose) {
  const latest = latestAttempt(job);
  const pick = (one) =>
    button(one.number, () => choose(one.number), {
      class: "attempt",
      "aria-label": `Show attempt ${one.number}`,
      "aria-pressed": String(one.number === shown),
    });
  const columns = [
    ["Attempt", latest > 1 ? pick : (one) => one.number, "tight"],
    ["Worker", (one) => one.worker + (one.devices.length ? `, GPU ${one.devices.join(", ")}` : "")],
    ["Started", (one) => exactly(one.started_at), "wide muted"],
    ["Result", (one) => (one.ended_at ? outcome(one) : "running")],
    ["Peak memory", (one) => one.peak_mem && size(one.peak_mem), "wide figure"],
    ["Ran for", ranFor, "figure"],
  ];
  const nearby = job.attempts.filter((one) => one.number < shown + LISTED / 2 || one.number <= LISTED);
  const listed = (nearby.length ? nearby : job.attempts).slice(-LISTED);
  const onchange = ({ target }) => target.reportValidity() && choose(target.valueAsNumber);
  const input = h("input", { type: "number", min: 1, max: latest, required: true, value: shown, onchange });
  const anyAttempt =
    listed.length < latest && h("label.attempt-choice", {}, "Show attempt", input, `of ${number(latest)}`);
  return (
    listed.length > 0 &&
    section(
      "Attempts",
      table("Attempts", columns, listed, (one) => one.number),
      anyAttempt,
    )
  );
}
