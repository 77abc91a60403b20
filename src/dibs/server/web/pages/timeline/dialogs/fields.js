// The booking form's fields, which hold a draft as requests.js describes it.

import { h, update } from "../../dom.js";
import { now } from "../../live.js";
import { field } from "../../parts.js";
import { DAY, number, size } from "../../words.js";
import { SITE } from "../describe.js";
import { fieldValue } from "../times.js";
import { PeriodFields } from "./period.js";
import { parseResources } from "./requests.js";

const REPEATS = { "": "Never", daily: "Every day", weekdays: "Monday to Friday", weekly: "Every week" };

const option = (value, text = value) => h("option", { value, key: value }, text);
const textInput = (more) => h("input", { autocomplete: "off", maxlength: 256, ...more });
const checkbox = (text, more) => h("label", { key: text }, h("input", { type: "checkbox", ...more }), text);

export class Fields {
  /** The ids of each worker's GPUs, by the worker's name. */
  #workers;
  #booking;
  #period;
  #where = h("select", { oninput: () => this.#showGpus([]) });
  #gpus = h("div.gpu-choice", { role: "group", "aria-label": "Which GPUs", oninput: () => this.#count() });
  #texts = {
    name: textInput({ placeholder: "optional" }),
    gpu: textInput({ inputmode: "decimal", placeholder: "0", oninput: () => this.#dropOtherCount() }),
    cpu: textInput({ inputmode: "decimal" }),
    mem: textInput(),
    resource: textInput({ placeholder: "such as licence=1, scratch=2T" }),
  };
  #machine;
  #repeat = h(
    "select",
    { oninput: () => this.#showLastDay() },
    Object.entries(REPEATS).map((pair) => option(...pair)),
  );
  #lastDay = h("input", { type: "date", disabled: true });
  #series = checkbox("Also change the later bookings of this series");

  /** `booking` is the one that is being changed, if any. */
  constructor(draft, workers, booking) {
    this.#workers = new Map(workers.map(({ name, devices }) => [name, devices.map((one) => one.id)]));
    this.#booking = booking;
    this.#period = new PeriodFields(draft, booking?.state === "active");
    const { name, gpu, cpu, mem, resource } = this.#texts;
    this.#machine = h("div.fields.three", {}, field("GPUs", gpu), field("CPUs", cpu), field("Memory", mem));
    const hasResources = Boolean(draft.resource) || workers.some((one) => one.name.endsWith(SITE));
    const spansSites = booking?.parts.length > 0;
    this.#where.disabled = booking?.state === "active";
    this.root = h(
      "fieldset.draft",
      {},
      !spansSites &&
        booking?.kind !== "downtime" && [
          h("div.fields", {}, field("Where", this.#where), field("Name", name)),
          this.#gpus,
          this.#machine,
          hasResources && h("div.fields.one", {}, field("Resources", resource)),
        ],
      this.#period.root,
      !booking && h("div.fields.even", {}, field("Repeat", this.#repeat), field("Last day", this.#lastDay)),
      booking?.recurs && this.#series,
    );
    this.set(draft);
  }

  set(changes) {
    for (const [name, input] of Object.entries(this.#texts)) input.value = changes[name] ?? input.value;
    this.#period.set(changes);
    if (changes.worker === undefined) return;
    const { worker, devices } = changes;
    if (worker) this.#workers.set(worker, [...new Set([...(this.#workers.get(worker) ?? []), ...devices])]);
    const names = [...this.#workers.keys()].filter(
      (one) => one === worker || !(this.#booking && (one.includes("/") || [one, worker].includes(SITE))),
    );
    update(
      this.#where,
      !this.#booking && option("", "Any worker"),
      names.map((one) => option(one)),
    );
    this.#where.value = worker ?? "";
    this.#showGpus(devices);
  }

  /** Returns the draft, with an `error` if the fields cannot be sent. */
  read() {
    const texts = Object.entries(this.#texts).map(([name, input]) => [name, input.value.trim()]);
    const draft = {
      ...Object.fromEntries(texts),
      ...this.#period.read(),
      worker: this.#where.value || null,
      devices: this.#chosen(),
      repeat: this.#repeat.value,
      lastDay: this.#lastDay.value,
      series: this.#series.firstChild.checked,
    };
    if (!parseResources(draft.resource)) draft.error ??= "Write each resource as NAME=AMOUNT.";
    if (draft.worker?.endsWith(SITE) && !draft.resource) draft.error ??= "Name the resources to book.";
    if (draft.repeat && draft.from === null) draft.error ??= "A booking that repeats must start after now.";
    if (draft.repeat && !draft.lastDay) draft.error ??= "Give the last day.";
    return draft;
  }

  isName = (input) => input === this.#texts.name;

  tick = () => this.#period.tick();

  /** Shows in the empty fields what the booking would get. */
  showDefaults({ cpu, mem } = {}) {
    this.#texts.cpu.placeholder = cpu ? number(cpu) : "automatic";
    this.#texts.mem.placeholder = mem ? size(mem) : "automatic";
  }

  #chosen = () => [...this.#gpus.querySelectorAll(":checked")].map((box) => box.value);

  #showGpus(chosen) {
    const ids = this.#workers.get(this.#where.value) ?? [];
    this.#gpus.hidden = !ids.length;
    this.#machine.hidden = this.#where.value.endsWith(SITE);
    this.#gpus.replaceChildren(
      ...ids.map((id) => checkbox(`GPU ${id}`, { value: id, checked: chosen.includes(id) })),
    );
  }

  /** Whether the number of GPUs agrees with those that are ticked. A fraction goes with one GPU. */
  #agrees = () => Math.ceil(Number(this.#texts.gpu.value)) === this.#chosen().length;

  #count() {
    if (!this.#agrees()) this.#texts.gpu.value = this.#chosen().length;
  }

  #dropOtherCount() {
    if (this.#texts.gpu.value.trim() && !this.#agrees()) this.#showGpus([]);
  }

  #showLastDay() {
    const { from } = this.#period.read();
    this.#lastDay.disabled = !this.#repeat.value;
    this.#lastDay.value =
      this.#repeat.value && (this.#lastDay.value || fieldValue((from || now()) + 28 * DAY).slice(0, 10));
  }
}
