// The page of one job or task: why it waits, its progress, its attempts, what it uses and its output.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { actions } from "../jobactions.js";
import { cursorPaging } from "../paging.js";
import { jobBadge } from "../parts.js";
import { attemptList, latestAttempt } from "./attempts.js";
import { logView } from "./log/view.js";
import { summary, trouble, whyItWaits } from "./summary.js";
import { arrayProgress, taskList } from "./tasks.js";
import { useSection } from "./use.js";

const TASKS = 20;

export function jobPage({ id, query, change, me, signal }) {
  const [top, below, output] = [h("div"), h("div"), h("div")];
  const path = `/jobs/${encodeURIComponent(id)}`;
  const paging = cursorPaging(query, change, "Previous", "Next");
  const use = useSection();
  let log = null;

  /** Returns the attempt that the address names, or else the latest. An array has none of its own. */
  function shownAttempt(job) {
    const [named, latest] = [Number(query.attempt), job.array ? 0 : latestAttempt(job)];
    return Number.isInteger(named) && named > 0 && named < latest ? named : latest;
  }

  async function load() {
    const job = await get(path);
    const [attempt, last] = [shownAttempt(job), job.attempts.at(-1)];
    const [why, tasks, history] = await Promise.all([
      job.tasks.queued + job.tasks.waiting + job.tasks.preparing + job.paused > 0 && get(`${path}/why`),
      job.array && get(`${path}/tasks`, { state: query.state, cursor: query.cursor, limit: TASKS }),
      // A task that reuses a result lists the attempts of another task.
      attempt > 0 && attempt <= last?.number && get(`/stats/${last.task}/history`, { attempt }),
    ]);
    return { job, attempt, why, tasks, history };
  }

  function draw({ job, attempt, why, tasks, history }) {
    const title = h("h1", {}, h("span.muted", {}, `${job.id} `), job.name, " ", jobBadge(job));
    update(
      top,
      h("div.heading", {}, title, h("div.tools", {}, actions(job, me, query.state))),
      trouble(job),
      why && whyItWaits(why, job),
      summary(job),
    );
    // Choosing the latest attempt leaves the address free, so that the page moves on to a retry.
    const choose = (number) => change({ attempt: number < latestAttempt(job) && number });
    update(
      below,
      tasks ? [arrayProgress(job), taskList(tasks, query.state, paging)] : attemptList(job, attempt, choose),
    );
    const which = latestAttempt(job) > 1 ? ` of attempt ${attempt}` : "";
    use.draw(history, attempt < latestAttempt(job) || !job.tasks.running, which);
    if (!me.owns(job.user)) {
      update(output, h("p.muted.private", {}, `Only ${job.user} and admins can see its command and output.`));
    } else if (attempt) {
      log ??= logView(id, signal);
      if (!log.root.parentNode) output.append(log.root);
      log.show(attempt, which);
    }
  }

  return { title: `Job ${id}`, root: h("div", {}, top, below, use.root, output), load, draw };
}
