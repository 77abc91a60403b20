// The page of groups and quotas. Everyone may read it, and an admin gets the buttons that change them.

import { actionButton, confirmThen } from "../actions.js";
import { get, request } from "../api.js";
import { h, update } from "../dom.js";
import { matches, pageOf, searchBox } from "../paging.js";
import { button, heading, table, userName } from "../parts.js";
import { amounts, number, plural, exactDuration } from "../words.js";
import { addressOf, CHANGED, EVERYONE, edit, UNSET } from "./editor.js";

const PAGE = 20;
const MEMBERS_SHOWN = 5;
const NONE_OF = new Map(Object.entries({ gpu: "GPUs", cpu: "CPUs", mem: "memory" }));
const TIME_LIMITS = {
  max_time: "Jobs",
  max_grace: "Grace",
  max_booking_length: "Bookings",
  max_booking_ahead: "Booking ahead",
};

/** Describes limits. A limit of 0 is named, since leaving it out would say that there is none. */
function most(limits) {
  const zeros = Object.keys(limits).filter((name) => limits[name] === 0);
  const parts = [amounts(limits), ...zeros.map((name) => `no ${NONE_OF.get(name) ?? name}`)];
  return parts.filter(Boolean).join(", ") || h("span.muted", {}, "No limit");
}

const holding = ({ used, beyond }) => [
  amounts(used),
  amounts(beyond) && h("small.beyond", {}, `${amounts(beyond)} beyond the quota`),
];

function otherLimits({ time_limits_s, weight, max_priority }) {
  const times = Object.entries(time_limits_s).map(
    ([name, seconds]) => `${TIME_LIMITS[name]}: ${seconds === null ? "no limit" : exactDuration(1000 * seconds)}`,
  );
  const turn = [
    weight !== 1 && `Weight: ${number(weight, 3)}`,
    max_priority && `Priority: up to ${max_priority}`,
  ];
  return [...times, ...turn].filter(Boolean).map((text) => h("span.label", {}, text));
}

function members({ members }) {
  if (members.length <= MEMBERS_SHOWN) return members.join(", ") || h("span.muted", {}, "Nobody");
  // `update` would close an open <details>, so the whole list is in a box that scrolls.
  const list = h("div.many", { tabindex: 0, role: "group", "aria-label": "Members" }, members.join(", "));
  return [h("small", {}, plural(members.length, "member")), list];
}

/** Adds a column for a phone, in which the wide columns are stacked. */
function withSummary(first, wide, last) {
  const line = (item, [title, cell]) => {
    const content = [cell(item)].flat().filter(Boolean);
    return content.length > 0 && h("div", {}, h("span.muted", {}, `${title}: `), content);
  };
  const summary = (item) => [h("b", {}, first[1](item)), wide.map((column) => line(item, column))];
  const shown = [first, ...wide].map(([title, cell, kind = ""]) => [title, cell, `wide ${kind}`]);
  return [[first[0], summary, "narrow"], ...shown, last];
}

function askToRemove(kind, name, { version, members }) {
  const { path, what } = addressOf(kind, name);
  const effects = {
    group: `It has ${plural(members?.length ?? 0, "member")}. Their jobs go on, without its quota and guarantee.`,
    user: `The default quota then applies to ${name}.`,
    default: "Users then have only the limits that are set for them or their groups.",
  };
  return confirmThen(`Remove ${what}?`, effects[kind], "Remove it", async () => {
    try {
      await request("DELETE", path, { if_version: version });
      return `Removed ${what}.`;
    } catch (error) {
      if (error.code !== CHANGED) throw error;
      return `Nothing was removed, because ${what} has been changed or removed meanwhile.`;
    }
  });
}

export function quotasPage(place) {
  const { query, change, me } = place;
  const body = h("div");
  let resources = null;

  function buttons(kind, name, record) {
    const { what } = addressOf(kind, name);
    const own = record.version === UNSET ? null : record;
    return [
      actionButton("Change", `Change ${what}`, () => edit(kind, name, own, resources)),
      own && actionButton("Remove", `Remove ${what}`, () => askToRemove(kind, name, own)),
    ];
  }

  const actions = (cell) => me.admin && [h("span.unseen", {}, "Actions"), cell, "buttons"];
  const groupColumns = withSummary(
    ["Group", (group) => group.name, "name"],
    [
      ["Members", members, "people"],
      ["Guarantee", (group) => amounts(group.guarantee)],
      ["Most at once", (group) => most(group.limits)],
      ["Holding now", holding],
      ["Also", otherLimits],
    ],
    actions((group) => buttons("group", group.name, group)),
  );
  const whose = ({ user, version }) =>
    user === EVERYONE
      ? "Default for each user"
      : [userName(user), version === UNSET && h("small", {}, "by default")];
  const quotaColumns = withSummary(
    ["User", whose, "name"],
    [
      ["Most at once", (quota) => most(quota.limits)],
      ["Holding now", holding],
      ["Also", otherLimits],
    ],
    actions((quota) => buttons(quota.user === EVERYONE ? "default" : "user", quota.user, quota)),
  );

  function list(title, about, columns, items, none, tools) {
    const [shown, pager] = pageOf(items, PAGE, title.toLowerCase(), place);
    const nothing = h("p.card.nothing", {}, query.search ? "None has that name." : none);
    return h(
      "section",
      { key: title },
      h(
        "div.heading",
        {},
        h("div", {}, h("h2", {}, title), h("p.muted", {}, about)),
        h("div.tools", {}, tools),
      ),
      shown.length ? table(title, columns, shown, (one) => one.name ?? one.user) : nothing,
      pager,
    );
  }

  function draw([groups, quotas]) {
    const add = (text, kind, name) =>
      me.admin && button(text, () => edit(kind, name, null, resources), { key: kind });
    update(
      body,
      list(
        "Groups",
        "A group's members have a fair share, a quota and a guarantee in common.",
        groupColumns,
        groups.filter((group) => matches(query.search, group.name, ...group.members)),
        "There are no groups.",
        add("New group", "group"),
      ),
      list(
        "Quotas",
        "A quota limits what one user may hold at once. A user's own overrides the default, value by value.",
        quotaColumns,
        quotas.filter(({ user }) => user === EVERYONE || matches(query.search, user)),
        "No user has a quota.",
        [quotas[0]?.user !== EVERYONE && add("Set a default", "default", EVERYONE), add("New quota", "user")],
      ),
    );
  }

  async function load() {
    if (me.admin) resources ??= (await get("/overview")).total;
    return Promise.all([get("/groups"), get("/quotas")]);
  }

  const search = searchBox("User or group", query.search, (search) =>
    change({ search, groups: 0, quotas: 0 }),
  );
  return {
    title: "Quotas",
    root: h("div.quotas", {}, heading("Groups and quotas", search), body),
    load,
    draw,
  };
}
