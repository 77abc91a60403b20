"""The `sinfo` command, which lists the workers as the nodes of partitions."""

from collections.abc import Callable
from typing import NamedTuple

from dibs.integrations.sbatch import values
from dibs.integrations.slurm import site
from dibs.integrations.slurm.listing import columns, jobs, nodes, units
from dibs.integrations.slurm.listing.columns import Field, Layout
from dibs.integrations.slurm.listing.nodes import Partition, SlurmNode
from dibs.integrations.slurm.options import OptionTable, comma_list
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

USAGE = """
Usage: sinfo [OPTIONS]
Lists the workers of your dibs site.
  -p, --partition=NAMES  -n, --nodes=HOSTS  -t, --states=STATES  -d, --dead  -r, --responding
  -o, --format=FORMAT  -O, --Format=FIELDS  -l, --long  -N, --Node  -s, --summarize  -R, --list-reasons
  -e, --exact  -h, --noheader  -S, --sort=LETTERS  -i, --iterate=SECONDS
"""
_OPTIONS = OptionTable(
    """all/a clusters/M= dead/d exact/e Format/O= format/o= hide iterate/i= list-reasons/R local
    long/l noconvert Node/N nodes/n= noheader/h partition/p= responding/r sort/S= states/t=
    summarize/s verbose/v""",
    {"json yaml": "use dibs worker ls --json", "reservation/T": "use dibs book ls", "federation": None},
    {"cluster": "clusters"},
    {f"SINFO_{name.upper()}": name for name in ("format", "partition", "sort")},
)
_FORMATS = {
    ("summarize",): "%#P %.5a %.10l %.16F %N",
    ("Node", "long"): "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%#N %.6D %.#P %6t",
    ("list-reasons", "long"): "%20E %12U %19H %6t %N",
    ("list-reasons",): "%20E %9u %19H %N",
    ("long",): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    (): "%#P %.5a %.10l %.6D %.6t %N",
}
_STATE_FILTERS = {
    **{
        name: {state}
        for state, short in nodes.STATES.items()
        for name in (state.rstrip("*"), short.rstrip("*"))
    },
    **dict.fromkeys(("alloc", "allocated"), frozenset(("allocated", "mixed"))),
    "drain": {"drained", "draining"},
    "no_respond": {"down*"},
    "all": set(nodes.STATES),
    **dict.fromkeys(
        ("comp", "completing", "fail", "future", "maint", "planned", "resv", "reserved", "unk", "unknown"),
        frozenset[str](),
    ),
}


class _NodeGroup(NamedTuple):
    """The nodes that share a line."""

    partition: Partition
    nodes: list[SlurmNode]


def _constant(names: str, title: str, value: object) -> Field[_NodeGroup]:
    return Field(names, title, lambda group: value)


def _shared(names: str, title: str, value: Callable[[SlurmNode], object]) -> Field[_NodeGroup]:
    return Field(names, title, lambda group: value(group.nodes[0]) if group.nodes else "n/a")


def _least(names: str, title: str, value: Callable[[SlurmNode], int]) -> Field[_NodeGroup]:
    """Makes a field that shows the least of the nodes' values, with a + if some have more."""

    def written(group: _NodeGroup) -> str:
        found = set(map(value, group.nodes)) or {0}
        return f"{min(found)}{'+' * (len(found) > 1)}"

    return Field(names, title, written)


def _node_counts(group: _NodeGroup) -> list[int]:
    busy = sum(node.state in ("allocated", "mixed", "draining") for node in group.nodes)
    idle = sum(node.state == "idle" for node in group.nodes)
    return [busy, idle, len(group.nodes) - busy - idle, len(group.nodes)]


def _cpu_counts(group: _NodeGroup) -> str:
    total, used = sum(node.cpus for node in group.nodes), sum(node.used_cpus for node in group.nodes)
    idle = sum(node.cpus - node.used_cpus for node in group.nodes if node.usable)
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _state_order(group: _NodeGroup) -> int:
    return -list(nodes.STATES).index(group.nodes[0].state) if group.nodes else 1


def _time_limit(group: _NodeGroup) -> str:
    return "infinite" if (limit_s := group.partition.max_time_s) is None else units.short_duration(limit_s)


_SPLITTING: list[Field[_NodeGroup]] = [
    Field("P Partition", "PARTITION", lambda group: group.partition.name + "*" * group.partition.is_default),
    Field("R PartitionName", "PARTITION", lambda group: group.partition.name),
    Field("l Time", "TIMELIMIT", _time_limit),
    _shared("t StateCompact", "STATE", lambda node: nodes.STATES[node.state])._replace(order=_state_order),
    _shared("T StateLong", "STATE", lambda node: node.state)._replace(order=_state_order),
    _shared("n NodeHost", "HOSTNAMES", lambda node: node.name),
    _shared("o NodeAddr", "NODE_ADDR", lambda node: node.worker["address"] or node.name),
    _shared("G Gres", "GRES", lambda node: node.gres()),
    _shared("GresUsed", "GRES_USED", lambda node: node.gres(used=True)),
    _shared("f Features", "AVAIL_FEATURES", lambda node: node.features),
    _shared("b features_act", "ACTIVE_FEATURES", lambda node: node.features),
    _shared("AllocMem", "ALLOCMEM", lambda node: node.mebibytes("mem", used=True)),
    _shared("E Reason", "REASON", lambda node: node.reason),
    _shared("u User", "USER", lambda node: node.worker["drained_by"] or "Unknown"),
    _shared("U UserLong", "USER", lambda node: node.worker["drained_by"] or "Unknown"),
    _shared("v Version", "VERSION", lambda node: node.worker["version"] or "N/A"),
]
"""Nodes that differ in one of these fields get lines of their own, if the format has the field."""
_SIZES: list[Field[_NodeGroup]] = [
    _least("c CPUs", "CPUS", lambda node: node.cpus),
    _least("X Sockets", "SOCKETS", lambda node: node.cpus),
    _least("m Memory", "MEMORY", lambda node: node.mebibytes("mem")),
    _least("d Disk", "TMP_DISK", lambda node: node.mebibytes("disk")),
    _least("e FreeMem", "FREE_MEM", lambda node: node.mebibytes("mem") - node.mebibytes("mem", used=True)),
]
"""These fields split lines only with --exact."""
_OTHERS: list[Field[_NodeGroup]] = [
    Field("N NodeList", "NODELIST", lambda group: units.host_list(node.name for node in group.nodes)),
    Field("D Nodes", "NODES", lambda group: len(group.nodes)),
    Field("A NodeAI", "NODES(A/I)", lambda group: "/".join(map(str, _node_counts(group)[:2]))),
    Field("F NodeAIOT", "NODES(A/I/O/T)", lambda group: "/".join(map(str, _node_counts(group)))),
    Field("C CPUsState", "CPUS(A/I/O/T)", _cpu_counts),
    Field("z SocketCoreThread", "S:C:T", lambda group: f"{_SIZES[0].value(group)}:1:1"),
    _constant("Y Cores", "CORES", 1),
    _constant("Z Threads", "THREADS", 1),
    _constant("a Available", "AVAIL", "up"),
    _constant("L DefaultTime", "DEFAULTTIME", "n/a"),
    _constant("s Size", "JOB_SIZE", "1-infinite"),
    _constant("r Root", "ROOT", "no"),
    _constant("h OverSubscribe", "OVERSUBS", "NO"),
    _constant("g Groups", "GROUPS", "all"),
    _constant("w Weight", "WEIGHT", 1),
    _constant("H TimeStamp", "TIMESTAMP", "Unknown"),
    _constant("O CPUsLoad", "CPU_LOAD", "N/A"),
    _constant("V Cluster", "CLUSTER", jobs.CLUSTER),
]


def main(argv: list[str]) -> int:
    options, operands, in_order = _OPTIONS.parse(argv)
    if operands:
        raise InvalidError(f"Unrecognized option: {quote_short(operands[0])}")
    options = columns.with_one_format(options, in_order)
    jobs.check_cluster(options)
    default = next(text for flags, text in _FORMATS.items() if options.keys() >= set(flags))
    layout = Layout([*_SPLITTING, *_SIZES, *_OTHERS], options, default)
    order = options.get("sort") or ("N" if "Node" in options else "-t")
    layout.sort([], order)
    wanted, connection = _filter(options), site.connect()

    def show() -> None:
        names = comma_list(options.get("partition", ""))
        found = [one for one in nodes.partitions(connection) if not names or one.name in names]
        groups = _grouped(found, wanted, layout, options)
        layout.sort(groups, order)
        if not options.keys() & {"sort", "Node"}:
            groups.sort(key=lambda group: found.index(group.partition))
        layout.print(groups, "noheader" not in options)

    return columns.repeat(options, show)


def _filter(options: dict[str, str]) -> Callable[[SlurmNode], bool]:
    states = set[str]()
    for name in comma_list(options.get("states", "").lower()) or ["all"]:
        if name not in _STATE_FILTERS:
            raise InvalidError(f"dibs does not support the node state {quote_short(name)}")
        states |= _STATE_FILTERS[name]
    for option, kept in (
        ("list-reasons", {"down*", "drained", "draining"}),
        ("dead", {"down*"}),
        ("responding", nodes.STATES.keys() - {"down*"}),
    ):
        states &= kept if option in options else states
    hosts = set(values.hosts(options.get("nodes", "")))
    return lambda node: node.state in states and (not hosts or node.name in hosts)


def _grouped(
    partitions: list[Partition],
    wanted: Callable[[SlurmNode], bool],
    layout: Layout[_NodeGroup],
    options: dict[str, str],
) -> list[_NodeGroup]:
    splitting = _SPLITTING + _SIZES * ("exact" in options)
    fields = [column.field for column in layout.columns if column.field in splitting]
    groups: dict[tuple[object, ...], _NodeGroup] = {}
    for partition in partitions:
        chosen = list(filter(wanted, partition.nodes))
        # A partition with no such node still gets a line, if the lines are partitions'.
        if not (chosen or "Node" in options) and any(one.title == "PARTITION" for one in fields):
            groups[partition.name,] = _NodeGroup(partition, [])
        for node in chosen:
            own = (partition.name, node.name) if "Node" in options else ()
            key = (None, *own, *(field.value(_NodeGroup(partition, [node])) for field in fields))
            if node not in (group := groups.setdefault(key, _NodeGroup(partition, []))).nodes:
                group.nodes.append(node)
    return list(groups.values())
