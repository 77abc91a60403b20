// A small chart of some quantities over time, with a dashed line at the amount that was asked for.

import { h } from "../dom.js";
import { exactly, when } from "../words.js";

const [WIDTH, HEIGHT] = [1000, 100];
const HEADROOM = 1.08;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Returns the outlines of a line's stretches as lists of points. An unknown value leaves a gap. */
function stretches(values, xs, y) {
  const all = [[]];
  values.forEach((value, index) => {
    if (value === null) all.push([]);
    else all.at(-1).push([xs[index], y(value)], [xs[index + 1], y(value)]);
  });
  return all.filter((points) => points.length);
}

/**
 * Builds a chart. Each of `lines` is `{name, values}`, and value `i` holds from `times[i]` to `times[i + 1]`.
 * `format` puts a value into words. The scale reaches at least to `asked` and to `least`.
 */
export function chart({ title, summary, times, lines, format, asked, least = 0 }) {
  const top = Math.max(least, asked ?? 0, ...lines.flatMap((line) => line.values)) || 1;
  const [start, end] = [times[0], times.at(-1)];
  const xs = times.map((time) => (WIDTH * (time - start)) / (end - start));
  const y = (value) => HEIGHT * (1 - value / top / HEADROOM);
  const drawings = lines.map(({ values }, place) => {
    const shapes = stretches(values, xs, y).flatMap((points) => {
      const area = [[points[0][0], HEIGHT], ...points, [points.at(-1)[0], HEIGHT]];
      const fill = lines.length === 1 ? [svg("polygon", { points: area.join(" ") })] : [];
      return [...fill, svg("polyline", { points: points.join(" ") })];
    });
    return svg("g", { class: `series-${place % 8}` }, ...shapes);
  });
  const level = (value, kind) => svg("line", { class: kind, x2: WIDTH, y1: y(value), y2: y(value) });
  const pointer = svg("line", { class: "pointer", y2: HEIGHT, visibility: "hidden" });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" },
    ...[top, top / 2].map((value) => level(value, "grid")),
    ...drawings,
    ...(asked ? [level(asked, "asked")] : []),
    pointer,
  );
  const reading = h("span.muted", {}, summary);
  plot.ariaLabel = `${title} over time: ${summary}`;
  plot.onpointermove = ({ offsetX }) => {
    const x = (WIDTH * offsetX) / plot.clientWidth;
    const index = Math.max(
      0,
      xs.slice(0, -1).findLastIndex((one) => one <= x),
    );
    const values = lines.map(({ values }) => (values[index] === null ? "unknown" : format(values[index])));
    reading.textContent = `${values.join(", ")} at ${exactly(times[index])}`;
    for (const name of ["x1", "x2"]) pointer.setAttribute(name, x);
    pointer.removeAttribute("visibility");
  };
  plot.onpointerleave = () => {
    reading.textContent = summary;
    pointer.setAttribute("visibility", "hidden");
  };
  const tick = (value) => h("span", { vars: { y: y(value) } }, format(value));
  const key = [
    lines.map(({ name }, place) => lines.length > 1 && h(`span.series-${place % 8}`, {}, name)),
    asked > 0 && h("span.asked", {}, `asked for ${format(asked)}`),
  ];
  const moment = end - start < 600_000 ? (time) => new Date(time).toLocaleTimeString() : when;
  return h(
    "figure.card.chart",
    {},
    h("figcaption", {}, h("strong", {}, title), reading),
    h("div.ticks", { "aria-hidden": "true" }, [top, top / 2, 0].map(tick)),
    plot,
    h("div.times", {}, h("span", {}, moment(start)), h("span", {}, moment(end))),
    h("div.key", {}, key),
  );
}
