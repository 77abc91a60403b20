"""Answers the PMI requests of one node's ranks. It has no I/O: bytes go in, and replies collect in `outbox`.

A rank publishes its addresses with `put`, waits in a barrier, and then reads those of the others with `get`.
Only the barrier involves other nodes, so the caller completes it, with `release`.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from dibs.integrations.sbatch.pmi import wire
from dibs.integrations.sbatch.pmi.wire import PmiMessage

_NAME_CHARS, _KEY_CHARS, _VALUE_CHARS = 256, 64, 1024
"""The sizes that clients are told to keep to, which are those of MPICH's own mpirun."""


class StepFailedError(Exception):
    """The MPI program cannot go on, so every task of the step must be killed."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        """`status` is the step's exit status, if the program has chosen one."""
        super().__init__(cause)
        self.status = status


def never_arrives(rank: int | str) -> StepFailedError:
    return StepFailedError(
        f"task {rank} has ended, and the other tasks wait for it in MPI; "
        "if each task is a program of its own, use --mpi=none"
    )


def process_mapping(nodes: Sequence[int]) -> str:
    """Describes the node of each rank, in blocks of (first node, number of nodes, ranks on each)."""
    blocks: list[list[int]] = []
    for node, run in groupby(nodes):
        count = len(list(run))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (node, count):
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, count])
    parts = [f"({first},{width},{count})" for first, width, count in blocks]
    text = f"(vector,{','.join(parts)})"
    # Only a cyclic distribution gets this long, and MPICH repeats a mapping that is shorter than the world.
    return text if len(text) < _VALUE_CHARS else f"(vector,{parts[0]})"


class PmiServer:
    def __init__(self, name: str, nodes: Sequence[int], ranks: Iterable[int]) -> None:
        """`nodes` has the node of every rank in the world, counted from 0, and `ranks` are this node's."""
        self._name, self._size = name, len(nodes)
        self._received = {rank: bytearray() for rank in ranks}
        mapping = {"PMI_process_mapping": process_mapping(nodes)}
        self._values = dict(mapping)
        self._job_attributes = mapping | {"universeSize": str(self._size)}
        self._node_attributes: dict[str, str] = {}
        self._awaited_attributes: list[tuple[int, PmiMessage]] = []
        self._in_barrier: dict[int, PmiMessage] = {}
        self._left: list[int] = []
        self.active: set[int] = set()
        """The ranks that are between MPI_Init and MPI_Finalize."""
        self.published: dict[str, str] = {}
        """What this node's ranks have put since the last barrier."""
        self.outbox: list[tuple[int, bytes]] = []

    @property
    def all_in_barrier(self) -> bool:
        return len(self._in_barrier) == len(self._received)

    def release(self, values: Mapping[str, str]) -> None:
        """Ends the barrier, once every node is in it. `values` are what the other nodes have published."""
        self._values |= values
        for rank, request in self._in_barrier.items():
            self._reply(rank, request, "barrier_out")
        self._in_barrier, self.published = {}, {}

    def leave(self, rank: int) -> None:
        """Notes that a task has ended."""
        if rank in self.active:
            raise StepFailedError(f"task {rank} has ended without MPI_Finalize")
        self._left.append(rank)
        self._check_waiting()

    def receive(self, rank: int, data: bytes) -> None:
        self._received[rank] += data
        try:
            while request := wire.take_message(self._received[rank]):
                self._answer(rank, request)
        except wire.ProtocolError as error:
            raise StepFailedError(f"task {rank} has written {error} to PMI_FD") from None
        self._check_waiting()

    def _check_waiting(self) -> None:
        if self._left and (self._in_barrier or self._awaited_attributes):
            raise never_arrives(self._left[0])

    def _answer(self, rank: int, request: PmiMessage) -> None:
        fields = request.fields
        key, value = fields.get("key", ""), fields.get("value", "")
        match command := fields.get("cmd") or fields["mcmd"]:
            case "init":
                if rank in self.active:  # A wrapper script has gone on to its next program.
                    raise StepFailedError(f"a program of task {rank} has ended without MPI_Finalize")
                self.active.add(rank)
                version, minor = (2, 0) if fields.get("pmi_version") == "2" else (1, 1)
                self._reply(rank, request, "response_to_init", pmi_version=version, pmi_subversion=minor)
            case "fullinit":
                versions = {"pmi-version": 2, "pmi-subversion": 0, "debugged": "FALSE", "pmiverbose": "FALSE"}
                self._reply(rank, request, "", rank=rank, size=self._size, appnum=0, **versions)
            case "get_maxes":
                sizes = {"kvsname_max": _NAME_CHARS, "keylen_max": _KEY_CHARS, "vallen_max": _VALUE_CHARS}
                self._reply(rank, request, "maxes", **sizes)
            case "get_appnum":
                self._reply(rank, request, "appnum", appnum=0)
            case "get_universe_size":
                self._reply(rank, request, "universe_size", size=self._size)
            case "get_my_kvsname":
                self._reply(rank, request, "my_kvsname", kvsname=self._name)
            case "job-getid":
                self._reply(rank, request, "", jobid=self._name)
            case "put" | "kvs-put":
                self._values[key] = self.published[key] = value
                self._reply(rank, request, "put_result")
            case "get" | "kvs-get":
                self._look_up(rank, request, self._values)
            case "barrier_in" | "kvs-fence":
                self._in_barrier[rank] = request
            case "info-getjobattr":
                self._look_up(rank, request, self._job_attributes)
            case "info-getnodeattr":
                self._get_node_attribute(rank, request)
            case "info-putnodeattr":
                self._node_attributes[key] = value
                self._reply(rank, request, "")
                waiting, self._awaited_attributes = self._awaited_attributes, []
                for one in waiting:
                    self._get_node_attribute(*one)
            case "finalize":
                self.active.discard(rank)
                self._reply(rank, request, "finalize_ack")
            case "abort":
                code = fields.get("exitcode", "")[:11]
                status = int(code) % 256 if code.removeprefix("-").isdecimal() else 1
                raise StepFailedError(f"task {rank} has aborted the MPI program", status or 1)
            case _:
                raise StepFailedError(f"dibs does not support the PMI request {command[:60]!a}; use mpirun")

    def _get_node_attribute(self, rank: int, request: PmiMessage) -> None:
        fields = request.fields
        if fields.get("key") not in self._node_attributes and fields.get("wait", "").upper() == "TRUE":
            self._awaited_attributes.append((rank, request))
        else:
            self._look_up(rank, request, self._node_attributes)

    def _look_up(self, rank: int, request: PmiMessage, values: Mapping[str, str]) -> None:
        value = values.get(request.fields.get("key", ""))
        found: dict[str, object] = {} if value is None else {"value": value}
        if request.version == 2:
            found["found"] = "TRUE" if found else "FALSE"
        self._reply(rank, request, "get_result", **found or {"rc": -1, "msg": "key_not_found"})

    def _reply(self, rank: int, request: PmiMessage, name_in_pmi_1: str, /, **values: object) -> None:
        name = name_in_pmi_1 if request.version == 1 else f"{request.fields.get('cmd')}-response"
        # A client with threads matches replies to requests by this field.
        thread = {"thrid": request.fields["thrid"]} if "thrid" in request.fields else {}
        fields = {"cmd": name, **thread, "rc": "0", **{key: str(value) for key, value in values.items()}}
        self.outbox.append((rank, PmiMessage(request.version, fields).encode()))
