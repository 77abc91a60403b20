// Charts what one attempt has used of the CPUs, memory and GPUs that it was granted.

import { h } from "../dom.js";
import { number, size, percent } from "../words.js";
import { chart } from "./chart.js";

const SAMPLE_MS = 2000;
const known = (lines) => lines.flatMap((line) => line.values).filter((value) => value !== null);

/** Returns the mean over time of all the lines' known values. */
function mean(lines, times) {
  let [sum, length] = [0, 0];
  for (const [index, value] of lines.flatMap((line) => [...line.values.entries()])) {
    const ms = value === null ? 0 : times[index + 1] - times[index];
    [sum, length] = [sum + value * ms, length + ms];
  }
  return sum / length;
}

function charts({ points, granted }) {
  const times = points.map((point) => Date.parse(point.at));
  times.push(times.at(-1) + Math.max(SAMPLE_MS, times.at(-1) - (times.at(-2) ?? Infinity)));
  const whole = (name) => [{ values: points.map((point) => point[name]) }];
  const eachGpu = (name) =>
    points[0].gpus.map(({ id }, place) => ({
      name: `GPU ${id}`,
      values: points.map((point) => point.gpus[place][name]),
    }));
  const all = [
    { title: "CPUs", lines: whole("cpu"), format: number, asked: granted.cpu },
    { title: "Memory", lines: whole("mem"), format: size, asked: granted.mem, isPeak: true },
    {
      title: "GPU use",
      lines: eachGpu("utilisation"),
      format: percent,
      asked: Math.min(1, granted.gpu),
      least: 1,
    },
    { title: "GPU memory", lines: eachGpu("mem"), format: size, asked: granted.gpu_mem, isPeak: true },
  ];
  return all
    .filter(({ lines }) => known(lines).length)
    .map(({ isPeak, asked, ...one }) => {
      const summary = isPeak
        ? `${one.format(Math.max(...known(one.lines)))} at most`
        : `${one.format(mean(one.lines, times))} on average`;
      return chart({ ...one, asked: asked || undefined, times, summary });
    });
}

function whatIsMissing({ points, granted }, ended) {
  if (!points.length)
    return ended
      ? "No use was measured, as happens when a run is very short."
      : "No use has been measured yet.";
  const gpus = points.flatMap((point) => point.gpus);
  const blind = granted.gpu > 0 && gpus.every((gpu) => gpu.utilisation === null);
  return blind && "The worker could not measure how busy the GPUs were.";
}

/** Returns the section, and a function that draws a history in it, or hides it if there is none. */
export function useSection() {
  const [title, grid, note] = [h("h2"), h("div.charts"), h("p.muted")];
  const root = h("section", { hidden: true }, title, grid, note);
  let drawn = "";
  function draw(history, ended, which) {
    root.hidden = !history;
    if (!history) return;
    title.textContent = `Use${which} over time`;
    note.textContent = whatIsMissing(history, ended) || "";
    note.hidden = !note.textContent;
    if (drawn === JSON.stringify(history)) return;
    drawn = JSON.stringify(history);
    grid.replaceChildren(...(history.points.length ? charts(history) : []));
  }
  return { root, draw };
}
