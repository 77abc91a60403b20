// The dialog that lists the user's own bookings. A series takes one entry, which opens to show the rest.

import { get } from "../../api.js";
import { h, update } from "../../dom.js";
import { badge, button, dialog } from "../../parts.js";
import { amounts, plural, problem, dateText } from "../../words.js";
import { isLive, named, placeText } from "../describe.js";
import { periodText } from "../times.js";
import { showDetails } from "./details.js";
import { asBar } from "./requests.js";

export function showMyBookings(timeline) {
  const list = h("div", {}, h("p.muted", {}, "Loading…"));
  const close = button("Close", () => box.close());
  const box = dialog("My bookings", list, h("div.actions", {}, close));
  const unfolded = new Set();
  let bookings = null;

  function entry(bar) {
    const open = () => {
      box.close();
      timeline.reveal(bar);
      showDetails(bar, timeline);
    };
    const facts = [bar.name, named(bar), placeText(bar.worker, bar.devices), amounts(bar.granted)];
    const words = [
      h("strong", {}, periodText(bar.from, bar.to)),
      bar.state !== "confirmed" && badge(bar.state),
      h("small", {}, facts.filter(Boolean).join(" · ")),
    ];
    return h("li", { key: bar.id }, button(words, open));
  }

  function series([next, ...later]) {
    if (!later.length) return entry(next);
    const isOpen = unfolded.has(next.series);
    const toggle = () => {
      unfolded[isOpen ? "delete" : "add"](next.series);
      draw();
    };
    const text = `↻ Repeats ${plural(later.length, "more time")}, until ${dateText(later.at(-1).from)}`;
    return [
      entry(next),
      h("li.repeats", { key: `after ${next.id}` }, button(text, toggle, { "aria-expanded": String(isOpen) })),
      isOpen && later.map(entry),
    ];
  }

  function draw() {
    const groups = Map.groupBy(bookings, (bar) => (bar.recurs ? `series ${bar.series}` : bar.id));
    const none = h("p.muted", {}, "You have no bookings. Drag over free time on the timeline to make one.");
    update(list, groups.size ? h("ul.my-bookings", {}, [...groups.values()].map(series)) : none);
  }

  async function refresh() {
    try {
      bookings = (await get("/bookings", { user: timeline.me.user })).map(asBar).filter(isLive);
      draw();
    } catch (error) {
      if (!bookings) update(list, h("p", {}, problem(error)));
    }
  }

  timeline.watch(box, refresh);
  refresh();
}
