// The section of a job's page that shows its output: the pane, its controls, and notes on what it shows.

import { h, update } from "../../dom.js";
import { button } from "../../parts.js";
import { sentence, size } from "../../words.js";
import { downloadButton } from "./download.js";
import { logPane } from "./pane.js";
import { logSearch } from "./search.js";

const STEPS = 1000;
const STREAMS = { both: "Both streams", stdout: "Standard output", stderr: "Standard error" };

function checkbox(text, checked, onChange) {
  const onchange = ({ target }) => onChange(target.checked);
  return h("label.check", {}, h("input", { type: "checkbox", checked, onchange }), text);
}

function describe({ size: bytes, growing, following, isWhole, position, error }) {
  if (bytes === undefined) return error ? "" : "Loading…";
  if (!bytes) return growing ? "No output yet." : "No output.";
  const place = isWhole || following ? size(bytes) : `At ${size(position)} of ${size(bytes)}`;
  return growing && following ? `${place}, following` : place;
}

export function logView(id, signal) {
  const path = `/jobs/${encodeURIComponent(id)}/logs`;
  const options = { attempt: null, stream: "both", raw: false };
  const source = () => ({ attempt: options.attempt, stream: options.stream });
  const pane = logPane(`${path}/page`, signal, draw);
  const search = logSearch(`${path}/search`, pane, source, signal);
  const [title, status, notes] = [h("h2"), h("span.muted.place"), h("div", { role: "status" })];
  let dragging = false;
  const slider = h("input", {
    type: "range",
    max: STEPS,
    "aria-label": "Place in the output",
    oninput: () => (dragging = true),
    onchange: () => {
      dragging = false;
      pane.goTo(slider.valueAsNumber < STEPS ? { at: slider.valueAsNumber / STEPS } : {});
    },
  });

  function set(changes) {
    pane.open({ ...Object.assign(options, changes) });
    if (!("raw" in changes)) search.restart();
  }

  function draw() {
    const state = pane.state();
    status.textContent = describe(state);
    slider.hidden = state.isWhole ?? slider.hidden;
    if (state.size && !dragging && !state.jumping) slider.value = (STEPS * state.position) / state.size;
    slider.ariaValueText = status.textContent;
    update(
      notes,
      state.error && h("p.error", {}, sentence(state.error.message)),
      state.unordered &&
        h("p.muted", {}, "The order between the two streams was not recorded for some of this."),
      state.forcedRaw &&
        h("p.muted", {}, "A part is shown raw, since its escape sequences could not be followed."),
    );
  }

  const streams = h(
    "select",
    { "aria-label": "Stream", onchange: ({ target }) => set({ stream: target.value }) },
    Object.entries(STREAMS).map(([value, text]) => h("option", { value }, text)),
  );
  const tools = h(
    "div.log-tools",
    {},
    search.form,
    streams,
    checkbox("Wrap", true, (wraps) => pane.root.classList.toggle("unwrapped", !wraps)),
    checkbox("Raw", false, (raw) => set({ raw })),
    downloadButton(id, path, source, signal),
  );
  const ends = [button("Start", () => pane.goTo({ at: 0 })), button("End", () => pane.goTo({}))];
  const foot = h("div.log-tools", {}, ends[0], slider, ends[1], status);
  slider.hidden = true;
  return {
    root: h("section", {}, title, h("div.card.output", {}, tools, search.results, notes, pane.root, foot)),
    /** `which` names the attempt in the title, if there are several. */
    show(attempt, which) {
      title.textContent = `Output${which}`;
      if (attempt !== options.attempt) set({ attempt });
    },
  };
}
