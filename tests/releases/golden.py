"""Records the bytes of every message, and the digests of `--key` and `--cache`, for this version of dibs.

Run `python -m tests.releases.golden` when a message has gained a field. The files of released versions are
never changed.
"""

import json
import os
import sqlite3
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

from msgspec import inspect, msgpack

import dibs
from dibs.model.protocol import packets, peer_messages, worker_messages
from dibs.worker.files import outputs
from dibs.worker.keeper import journal
from dibs.worker.keeper.protocol import FromKeeper, ToKeeper
from dibs.worker.users import protocol
from tests.support.fleet import Fleet
from tests.support.live_site import until

CHANNELS = {
    "to a worker": worker_messages.ToWorker,
    "to the server": worker_messages.ToServer,
    "packets from a worker": packets.FromWorker,
    "packets from the server": packets.FromServer,
    "questions": packets.ReadLog | packets.ListKept | packets.Forget | packets.Probe | packets.OpenTunnel,
    "to a keeper": ToKeeper,
    "from a keeper": FromKeeper,
    "journal": journal.Begun | journal.Result,
    "outputs that are owed": outputs._PendingOutputs,
    "attendant": protocol.Attach
    | protocol.Spawn
    | protocol.KillOrphans
    | protocol.DeleteFolders
    | protocol.RelayFiles,
    "asked of a peer": peer_messages.Asked,
    "told by a peer": peer_messages.Told,
    "request to a peer": peer_messages.PeerRequest,
    "reply of a peer": peer_messages.PeerReply,
}
KEYED = {
    "plain": {"command": ["true"]},
    "ignored": {"command": ["true"], "environment": {"A": "b"}, "umask": 0o77},
    "array": {"command": ["echo {}"], "shell": True, "array": "1-9:2", "max_running": 2, "retries": 1},
    "rows": {"command": ["echo", "{a}"], "each_row": [["a", "b"], ["é", "2"]], "stdin": "in", "cwd": "sub"},
    "needs": {
        "command": ["true"],
        "cpu": "2..4",
        "mem": "1GiB",
        "gpu": 0.5,
        "require": ["k=v"],
        "time": "1h",
    },
    "cron": {
        "command": ["true"],
        "cron": "0 9 * * *",
        "timezone": "Europe/Berlin",
        "env": {"Z": "1", "A": "2"},
    },
    "image": {"command": ["true"], "image": "busybox", "prepare": "ls", "output": ["out"], "name": "n"},
}
CACHED = {
    "plain": {"command": ["true"]},
    "files": {"command": "cat in > out", "shell": True, "input": "in", "output": "out", "stdin": "in"},
    "context": {
        "command": ["true"],
        "env": {"A": "é"},
        "prepare": "ls",
        "require": "k=v",
        "each_line": ["x"],
    },
    "image": {"command": ["true"], "image": f"busybox@sha256:{'0' * 64}"},
}


def sample(kind, numbers):
    """Plain data with every field filled, and none with its default."""
    match kind:
        case inspect.Metadata():
            return sample(kind.type, numbers)
        case inspect.StructType():
            fields = {field.encode_name: _field(field, numbers) for field in kind.fields}
            tag = {kind.tag_field: kind.tag} if kind.tag else {}
            return list(fields.values()) if kind.array_like else tag | fields
        case inspect.UnionType():
            return sample(next(one for one in kind.types if not isinstance(one, inspect.NoneType)), numbers)
        case inspect.TupleType():
            return [sample(one, numbers) for one in kind.item_types]
        case inspect.CollectionType():
            return [sample(kind.item_type, numbers)]
        case inspect.DictType():
            return {sample(kind.key_type, numbers): sample(kind.value_type, numbers)}
        case inspect.EnumType():
            return list(kind.cls)[-1].value
        case inspect.StrType():
            return f"{next(numbers):064}" if "{64}" in (kind.pattern or "") else f"text{next(numbers)}"
        case inspect.IntType():
            return 5 + next(numbers) % 100
        case inspect.BytesType():
            return b"\0\xff"
        case inspect.RawType():
            return {"type": "Ping"}
    return {inspect.BoolType: True, inspect.FloatType: 0.5}[type(kind)]


def _field(field, numbers):
    return not field.default if isinstance(field.default, bool) else sample(field.type, numbers)


def encoded_messages():
    """By channel and tag, in hexadecimal."""
    found = {}
    for channel, kinds in CHANNELS.items():
        described = inspect.type_info(kinds)
        for kind in getattr(described, "types", [described]):
            message = msgpack.decode(msgpack.encode(sample(kind, count())), type=kinds)
            found.setdefault(channel, {})[kind.tag or ""] = msgpack.encode(message).hex()
    return found


def digests(fleet):
    """As a real server stores them. It is run in the current folder."""
    site = fleet.leader = fleet.home("golden").start("--listen", "127.0.0.1:0", "--no-worker")
    ada = fleet.person("ada")
    for key, spec in KEYED.items():
        body = spec | {"key": key, "folder": "/data", "wait_for_worker": True}
        fleet.https(ada.env["DIBS_TOKEN"]).post("/v1/jobs", json=body).raise_for_status()
    Path("in").write_text("given\n")
    jobs = {
        name: ada.client.submit(**job, cache=True, wait_for_worker=True).id for name, job in CACHED.items()
    }
    with closing(sqlite3.connect(site.home / "dibs.db")) as store:

        def identity(job):
            return store.execute("SELECT identity FROM spans WHERE job = ?", (job,)).fetchone()[0]

        keys = {row[1]: row[2].hex() for row in store.execute("SELECT * FROM keys")}
        return {"key": keys, "cache": {name: until(lambda j=job: identity(j)) for name, job in jobs.items()}}


def main():
    path = Path(__file__).resolve().with_name(f"golden-{dibs.__version__}.json")
    with tempfile.TemporaryDirectory() as folder, closing(Fleet(folder)) as fleet:
        os.chdir(folder)
        golden = {"digests": digests(fleet), "messages": encoded_messages()}
    path.write_text(json.dumps(golden, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
