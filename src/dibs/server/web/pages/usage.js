// The usage page: what each user holds and has used, compared with their fair share.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { empty, heading, meter, table, userName } from "./parts.js";
import { amounts, number } from "./words.js";

const percent = (part) => `${number(100 * part, 0)}%`;
const share = (one) =>
  h(
    "span.share",
    { vars: { mark: one.fair_share } },
    meter(one.usage, 1, `${percent(one.usage)}, share ${percent(one.fair_share)}`),
  );

export function usagePage() {
  const list = h("div");

  function draw([users, quotas]) {
    const limits = new Map(quotas.map((quota) => [quota.user, amounts(quota.limits)]));
    const columns = [
      [
        "User",
        ({ user }) => h("a", { href: `#/jobs?${new URLSearchParams({ user })}` }, userName(user)),
        "name",
      ],
      ["Recent use", share],
      ["Holding now", (one) => amounts(one.holding), "wide"],
      quotas.length > 0 && ["Quota", (one) => limits.get(one.user) ?? limits.get("*"), "wide muted"],
      ["Running", (one) => number(one.running), "figure"],
      ["Queued", (one) => number(one.queued), "wide figure"],
      ["GPU hours", (one) => number(one.gpu_hours, 1), "wide figure"],
      ["Idle GPU hours", (one) => number(one.idle_gpu_hours, 1), "wide figure"],
      ["CPU hours", (one) => number(one.cpu_hours, 1), "wide figure"],
    ];
    const sorted = users.toSorted((one, other) => other.usage - one.usage);
    const note = h(
      "p.muted",
      {},
      "Recent use halves in weight each week. Users below their fair share go first.",
    );
    const none = empty(
      "Nobody has used anything yet",
      "Each user appears here with their first job, lease or booking.",
    );
    update(list, users.length ? [table("Usage", columns, sorted, (one) => one.user), note] : none);
  }

  const load = () => Promise.all([get("/usage"), get("/quotas")]);
  return { title: "Usage", root: h("div", {}, heading("Usage"), list), load, draw };
}
