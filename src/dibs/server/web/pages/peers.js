// The page of peers: the other sites at which this one may book and lease.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { reworded } from "./messages.js";
import { badge, empty, heading, table } from "./parts.js";
import { duration, exactly, number } from "./words.js";

const COLUMNS = [
  ["Peer", ({ name }) => h("a", { href: `#/?${new URLSearchParams({ search: `${name}/` })}` }, name), "name"],
  ["State", (peer) => [badge(peer.state), peer.status && h("small", {}, reworded(peer.status))]],
  ["Address", (peer) => peer.address, "wide muted"],
  ["Last heard", (peer) => exactly(peer.last_heard_at) ?? "never", "wide muted"],
  [
    "Calendar",
    (peer) => (peer.age_s === null ? "not copied yet" : `${duration(1000 * peer.age_s)} old`),
    "wide muted",
  ],
  ["Borrows here as", (peer) => peer.borrows_as ?? "", "wide muted"],
  ["Workers", (peer) => (peer.workers === null ? "unknown" : number(peer.workers)), "figure"],
];

export function peersPage() {
  const list = h("div");
  const none = () =>
    empty(
      "No peers",
      "A peer is another site at which you can book or lease capacity and run jobs. An admin adds one in a terminal.",
      "dibs peer add",
    );
  const draw = (peers) =>
    update(list, peers.length ? table("Peers", COLUMNS, peers, (peer) => peer.name) : none());
  return { title: "Peers", root: h("div", {}, heading("Peers"), list), load: () => get("/peers"), draw };
}
