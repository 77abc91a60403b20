// The table of what each user holds now, and of their recent use beside their fair share.

import { h } from "../dom.js";
import { matches, pageOf } from "../paging.js";
import { meter, section, table } from "../parts.js";
import { amounts, number, percent } from "../words.js";
import { userLink } from "./chart.js";

const PAGE = 20;
const share = (one) =>
  h(
    "span.share",
    { vars: { mark: one.fair_share } },
    meter(one.usage, 1, `${percent(one.usage)}, share ${percent(one.fair_share)}`),
  );
const COLUMNS = [
  ["User", (one) => userLink(one.user), "name"],
  ["Recent use", share],
  ["Holding now", (one) => amounts(one.holding), "wide"],
  ["Running", (one) => number(one.running), "figure"],
  ["Queued", (one) => number(one.queued), "figure"],
];

export function shares(users, place) {
  const found = users.filter((one) => matches(place.query.search, one.user));
  found.sort((one, other) => other.usage - one.usage);
  const [shown, buttons] = pageOf(found, PAGE, "shares", place);
  const note = "Recent use halves in weight each week. Users below their fair share go first.";
  return (
    shown.length > 0 &&
    section(
      "Fair share now",
      h("p.muted", {}, note),
      table("Fair share", COLUMNS, shown, (one) => one.user),
      buttons,
    )
  );
}
