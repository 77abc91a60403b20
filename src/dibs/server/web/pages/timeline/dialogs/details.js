// The dialog with a bar's details, which stays up to date while it is open.

import { actionButton } from "../../actions.js";
import { get } from "../../api.js";
import { h, update } from "../../dom.js";
import { badge, button, dialog, facts, jobLink, toast, userName } from "../../parts.js";
import { amounts, capital, problem, sentence } from "../../words.js";
import { describe, gpuState, isLive, named, placeText, times, title } from "../describe.js";
import { askToCancel, askToCancelSeries, askToRelease } from "./ending.js";
import { showEditing } from "./form.js";
import { asBar } from "./requests.js";

const MEMBERS_LISTED = 100;

const isBooked = (bar) => ["booking", "downtime"].includes(bar.kind);
const isJob = (bar) =>
  bar.id && (["run", "overrun"].includes(bar.kind) || (bar.kind === "earmark" && bar.state === "queued"));
const member = (one) => h("li", {}, isJob(one) ? jobLink(one.id, describe(one)) : describe(one));

function notes(bar, track) {
  const holds = ["running", "active"].includes(bar.state);
  const lanes = holds ? (track?.lanes ?? []).filter((lane) => bar.devices.includes(lane.device?.id)) : [];
  return [
    bar.gone && "This is no longer on the timeline, so these details may be out of date.",
    bar.note && sentence(bar.note),
    bar.kind === "earmark" &&
      "Capacity is set aside here so that the job gets its turn. The plan may change.",
    bar.kind === "run" && bar.count !== 1 && "Several runs are drawn as one. Zooming in may separate them.",
    bar.state === "preparing" && "The job's prepare step holds this capacity until the step ends.",
    bar.state === "paused" && "The job has given back its CPUs and GPUs, and keeps its memory.",
    bar.state === "resumes" && "This capacity is reserved for the job's way back from its pause.",
    bar.may_outlast && "The job goes on after its booking ends, unless someone else is due the capacity.",
    ...lanes.map((lane) => gpuState(lane) && `GPU ${lane.device.id} ${gpuState(lane).note}.`),
  ].filter(Boolean);
}

/** Finds the present state of a bar. A booking is asked for, since it may have been moved out of view. */
async function latest(bar, track) {
  const same = (one) =>
    one.kind === bar.kind && one.id === bar.id && (bar.kind !== "run" || one.from === bar.from);
  const drawn = bar.id && track?.bars.find(same);
  if (isBooked(bar)) return { ...asBar(await get(`/bookings/${bar.id}`)), members: drawn?.members ?? [] };
  return drawn || { ...bar, gone: Boolean(bar.id) };
}

export function showDetails(first, timeline) {
  const body = h("div.details");
  const box = dialog(title(first), body);
  const trackOf = ({ worker }) => timeline.tracks.find((one) => one.worker.name === worker);
  let bar = first;

  /** Makes a button that leaves this dialog for another. */
  const leadTo = (text, next, more) =>
    actionButton(
      text,
      `${text} (${named(bar).toLowerCase()})`,
      () => {
        box.close();
        return next(bar).catch((error) => toast(problem(error)));
      },
      more,
    );

  function changes() {
    if (!isLive(bar) || bar.gone || !timeline.me.owns(bar.user)) return null;
    if (bar.kind === "lease") return leadTo("Release the lease", askToRelease, { class: "danger" });
    return [
      leadTo(`Cancel the ${bar.kind}`, askToCancel, { class: "danger" }),
      bar.recurs && leadTo("Cancel this and later ones", askToCancelSeries, { class: "danger" }),
      leadTo("Edit", ({ id }) => showEditing(id, timeline), { class: "primary" }),
    ];
  }

  function draw() {
    box.querySelector("h2").textContent = title(bar);
    update(
      body,
      facts({
        What: named(bar) && named(bar) + (bar.recurs ? ", which repeats" : ""),
        User: bar.user && userName(bar.user),
        State: bar.state && badge(bar.state),
        Where: placeText(bar.worker, bar.devices),
        [bar.count > 1 || bar.count === null ? "Each holds" : "Holds"]: bar.granted && amounts(bar.granted),
        When: capital(times(bar)),
      }),
      notes(bar, trackOf(bar)).map((text) => h("p.muted", {}, text)),
      bar.members.length > 0 && h("ul.members", {}, bar.members.slice(0, MEMBERS_LISTED).map(member)),
      h(
        "div.actions",
        { key: "actions" },
        button("Close", () => box.close()),
        changes(),
        isJob(bar) && h("a.button.primary", { href: `#/jobs/${bar.id}` }, "Open the job"),
      ),
    );
  }

  async function refresh() {
    bar = await latest(bar, trackOf(bar)).catch(() => bar); // The page itself reports an outage.
    draw();
  }

  draw();
  body.querySelector(".actions button").focus();
  timeline.watch(box, refresh);
  if (isBooked(bar)) refresh();
}
