// Arranges one worker's bars in lanes: one for each GPU, and one for everything that uses no GPU.

import { now } from "../live.js";
import { isUnderWay } from "./describe.js";

const MAX_ROWS = 4;
const WHOLE_WORKER = ["downtime", "closing"];

function withTimes(bar, worker, range) {
  // An earmark that waits for jobs with no time limit has no start time, so it is drawn at the right edge.
  const from = bar.start ? Date.parse(bar.start) : Math.max(now(), range.end - range.length / 8);
  return { ...bar, worker: worker.name, from, to: bar.end ? Date.parse(bar.end) : Infinity, members: [] };
}

/** Makes a bar for the time that a run may go on after its booking, which is not into an earmark. */
function overrun(run, bars) {
  const next = bars.filter(
    (bar) => bar.kind === "earmark" && bar.to > run.to && bar.devices.some((id) => run.devices.includes(id)),
  );
  const to = Math.min(run.own_end ? Date.parse(run.own_end) : Infinity, ...next.map((bar) => bar.from));
  return to > run.to ? [{ ...run, kind: "overrun", inside: null, from: run.to, to }] : [];
}

/** Gives each block `clearUntil`, the time at which the next block in any of its rows starts. */
function markClearTime(blocks) {
  const nextStart = [];
  for (const block of blocks.toSorted((one, other) => other.bar.from - one.bar.from)) {
    block.clearUntil = Infinity;
    for (let row = block.top; row < block.top + block.height; row++) {
      block.clearUntil = Math.min(block.clearUntil, nextStart[row] ?? Infinity);
      nextStart[row] = block.bar.from;
    }
  }
  return blocks;
}

/** Whether two bars can share a row. They may overlap invisibly, but one may not hide the other. */
function apart(one, other, slackMs) {
  const overlap = Math.min(one.to, other.to) - Math.max(one.from, other.from);
  return overlap <= Math.min(slackMs, (one.to - one.from) / 2, (other.to - other.from) / 2);
}

/** Puts each bar in the first free row. Bars that fit in none are merged into "more" bars in a last row. */
function pack(bars, slackMs) {
  const filled = [];
  const rest = [];
  const weight = (bar) => (bar.kind !== "run" ? 0 : isUnderWay(bar) ? 1 : 2);
  const placed = [];
  for (const bar of bars.toSorted((one, other) => weight(one) - weight(other) || one.from - other.from)) {
    const clear = (row) => row.every((other) => apart(bar, other, slackMs));
    let row = filled.findIndex(clear);
    if (row < 0 && filled.length < MAX_ROWS) row = filled.push([]) - 1;
    if (row < 0) rest.push(bar);
    else {
      filled[row].push(bar);
      placed.push({ bar, row });
    }
  }
  const overflow = [];
  for (const bar of rest.sort((one, other) => one.from - other.from)) {
    if (!(bar.from < overflow.at(-1)?.to))
      overflow.push({
        kind: "more",
        worker: bar.worker,
        from: bar.from,
        to: bar.to,
        members: [],
        devices: [],
      });
    overflow.at(-1).to = Math.max(overflow.at(-1).to, bar.to);
    overflow.at(-1).members.push(bar);
  }
  const rows = filled.length + (overflow.length > 0);
  return { rows, placed: [...placed, ...overflow.map((bar) => ({ bar, row: filled.length }))] };
}

/** Lays out one worker. The lanes and blocks that it returns have a `top` and a `height`, in rows. */
export function layOut(worker, range) {
  const given = worker.bars.map((bar) => withTimes(bar, worker, range));
  const claims = new Map(given.filter((bar) => bar.kind !== "run").map((bar) => [bar.id, bar]));
  const overruns = given.filter((bar) => bar.may_outlast).flatMap((run) => overrun(run, given));
  const all = [...given, ...overruns].filter((bar) => bar.to >= range.start && bar.from < range.end);
  for (const bar of all) claims.get(bar.inside ?? "")?.members.push(bar);
  const covers = all.filter((bar) => WHOLE_WORKER.includes(bar.kind));
  const bars = all.filter((bar) => !claims.has(bar.inside ?? "") && !covers.includes(bar));
  const ids = worker.devices.map((device) => device.id);
  const lanes = [];
  const blocks = [];
  let top = 0;
  for (const device of [...worker.devices, null]) {
    const here = bars.filter((bar) =>
      device ? bar.devices.includes(device.id) : !bar.devices.some((id) => ids.includes(id)),
    );
    const whole = device ? here.filter((bar) => bar.granted.gpu >= 1) : [];
    const { rows, placed } = pack(
      here.filter((bar) => !whole.includes(bar)),
      range.length / 2000,
    );
    if (!device && !rows && ids.length && worker.state === "peer") continue;
    const height = Math.max(rows, device || ids.length ? 1 : 2);
    for (const bar of whole) {
      const above = blocks.findLast((block) => block.bar === bar && block.top + block.height === top);
      if (above) above.height += height;
      else blocks.push({ bar, top, height });
    }
    blocks.push(...placed.map(({ bar, row }) => ({ bar, top: top + row, height: 1 })));
    lanes.push({
      key: `${worker.name} ${device?.id}`,
      worker,
      device,
      top,
      height,
      bars: [...here, ...covers].sort((one, other) => one.from - other.from),
    });
    top += height;
  }
  return {
    worker,
    lanes,
    height: top,
    bars: all,
    blocks: markClearTime([...covers.map((bar) => ({ bar, top: 0, height: top })), ...blocks]),
  };
}
