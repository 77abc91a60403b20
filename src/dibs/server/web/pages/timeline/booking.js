// The booking form. Nothing can be confirmed until the server has checked exactly what the form holds.

import { post } from "../api.js";
import { h, update } from "../dom.js";
import { now, refreshNow } from "../live.js";
import { button, dialog, field, toast } from "../parts.js";
import { MINUTE, between, duration, problem, sentence } from "../words.js";

const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const local = (moment) =>
  new Date(moment - new Date(moment).getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);

/** Opens the form for the chosen lanes and times. With no lanes, the booking may be on any worker. */
export function showBooking({ lanes, from, to }, onClose) {
  const worker = lanes[0]?.worker;
  const devices = lanes.map((lane) => lane.device).filter(Boolean);
  const input = (value, more) => h("input", { value, autocomplete: "off", ...more });
  // Null means now. The time is kept here because the field cannot name an hour that repeats.
  let start = from > now() ? from : null;
  const places = [
    devices.length === 1 && h("option", { value: "device" }, `${worker.name}, GPU ${devices[0].id}`),
    worker &&
      h("option", { value: "worker" }, devices.length ? `${worker.name}, any of its GPUs` : worker.name),
    h("option", { value: "any" }, "Any worker"),
  ];
  const fields = {
    where: h("select", {}, places),
    name: input("", { placeholder: "optional", maxlength: 256 }),
    at: input(local(start ?? now()), { type: "datetime-local" }),
    length: input(duration(Math.max(MINUTE, Math.floor((to - (start ?? now())) / MINUTE) * MINUTE)), {
      required: true,
    }),
    gpu: input(devices.length, { inputmode: "decimal" }),
    cpu: input(1, { inputmode: "decimal" }),
    mem: input("", { placeholder: "e.g. 8GiB" }),
  };
  const answer = h("div.answer", { role: "status" });
  const confirm = h("button.primary", { disabled: true }, "Book");
  let [latestCheck, timer] = [0, null];

  function spec() {
    const value = (name) => fields[name].value.trim() || undefined;
    const gpu = Number(value("gpu") ?? 0) === 0 ? undefined : value("gpu");
    const device = value("where") === "device" && gpu ? devices[0].id : undefined;
    const require = value("where") === "any" ? [] : [`name=${worker.name}`];
    const thisMinute = start === null || (start > now() - MINUTE && start <= now());
    const at = thisMinute ? undefined : new Date(start).toISOString();
    return {
      needs: { gpu, cpu: value("cpu"), mem: value("mem"), device, require },
      at,
      for: value("length"),
      name: value("name"),
      timezone,
    };
  }

  function showAnswer(verdict, headline, ...rest) {
    answer.dataset.verdict = verdict;
    confirm.disabled = verdict !== "yes";
    update(answer, h("strong", {}, headline), rest);
  }

  function moveTo(moment) {
    start = moment;
    fields.at.value = local(moment);
    check();
  }

  async function check() {
    const thisCheck = ++latestCheck;
    const request = spec();
    try {
      const found = await post("/bookings/check", request);
      const later = !found.available && (await post("/bookings/check", { ...request, asap: true }));
      if (thisCheck !== latestCheck) return;
      const notes = found.warnings.map((text) => h("p", {}, sentence(text)));
      if (found.available)
        return showAnswer(
          "yes",
          "Available",
          h("p", {}, `${between(found.start, found.end)} on ${found.workers.join(", ")}.`),
          notes,
        );
      const offer =
        later.available &&
        button(`Use the earliest slot: ${between(later.start, later.end)}`, () =>
          moveTo(Date.parse(later.start)),
        );
      showAnswer("no", found.available === null ? "Unknown" : "Not available", notes, offer);
    } catch (error) {
      if (thisCheck === latestCheck) showAnswer("no", "This cannot be booked", h("p", {}, problem(error)));
    }
  }

  function oninput({ target }) {
    if (target === fields.name && answer.dataset.verdict === "yes") return;
    if (target === fields.at) start = Date.parse(target.value) || null;
    if (target === fields.gpu && Number(target.value) > 1 && fields.where.value === "device")
      fields.where.value = "worker";
    latestCheck++;
    showAnswer("", "Checking…");
    clearTimeout(timer);
    timer = setTimeout(check, 250);
  }

  async function onsubmit(event) {
    event.preventDefault();
    showAnswer("", "Booking…");
    try {
      const [made] = (await post("/bookings", spec())).bookings;
      const gpus = made.devices.length ? `, GPU ${made.devices.join(", ")}` : "";
      box.close();
      toast(
        `Booked ${made.workers[0]}${gpus}, ${between(made.start, made.end)}. Use it with --booking ${made.id}.`,
      );
      refreshNow();
    } catch (error) {
      if (error.status === 409) check();
      else
        showAnswer(
          "no",
          error.status ? "It was not booked" : "It may not have been booked",
          h("p", {}, problem(error)),
        );
    }
  }

  const form = h(
    "form",
    { oninput, onsubmit },
    h("div.fields", {}, field("Where", fields.where), field("Name", fields.name)),
    h("div.fields", {}, field("From", fields.at), field("For", fields.length)),
    h(
      "div.fields.three",
      {},
      field("GPUs", fields.gpu),
      field("CPUs", fields.cpu),
      field("Memory", fields.mem),
    ),
    answer,
    h(
      "div.actions",
      {},
      button("Close", () => box.close()),
      confirm,
    ),
  );
  const box = dialog("Book", form);
  box.addEventListener("close", onClose);
  showAnswer("", "Checking…");
  check();
}
