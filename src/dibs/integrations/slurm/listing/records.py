"""Writes the records that `scontrol show` prints, each as lines of NAME=VALUE."""

import math
from collections.abc import Mapping

from dibs.integrations.slurm.listing import units
from dibs.integrations.slurm.listing.jobs import SlurmJob, account_of
from dibs.integrations.slurm.listing.nodes import Partition, SlurmNode

Record = list[Mapping[str, object]]
_NULL = "(null)"
_NODE_STATES = {"down*": "DOWN+NOT_RESPONDING", "drained": "IDLE+DRAIN", "draining": "MIXED+DRAIN"}


def of_job(job: SlurmJob) -> Record:
    row, account = job.row, account_of(job.row["user"])
    array = {"ArrayJobId": row["job"], "ArrayTaskId": job.index_text} if job.indices else {}
    if job.indices and row["max_running"]:
        array["ArrayTaskThrottle"] = row["max_running"]
    files = {"StdErr": "error", "StdIn": "input", "StdOut": "output"}
    record: Record = [
        {"JobId": job.number, **array, "JobName": row["name"]},
        {"UserId": row["user"] + (f"({account.pw_uid})" if account else "")},
        {
            "Priority": row["priority"],
            "Nice": -row["priority"],
            "Account": row["group"] or _NULL,
            "QOS": job.qos,
        },
        {"JobState": job.state, "Reason": job.reason, "Dependency": job.dependency or _NULL},
        {"Restarts": job.restarts, "BatchFlag": int(row["script"] is not None), "ExitCode": job.exit_code},
        {"RunTime": units.long_duration(job.elapsed_s), "TimeLimit": units.long_duration(row["time_s"])},
        {"SubmitTime": units.moment(job.submitted), "EligibleTime": units.moment(job.eligible)},
        {"StartTime": units.moment(job.expected_start), "EndTime": units.moment(job.expected_end)},
        {"Partition": job.partition},
        {"NodeList": job.hosts},
        {"BatchHost": row["workers"][0]} if row["workers"] else {},
        {
            "NumNodes": row["nodes"],
            "NumCPUs": job.cpus,
            "NumTasks": job.tasks,
            "CPUs/Task": job.script.get("cpus_per_task", 1),
        },
        {"TRES": job.tres()},
        {
            "MinCPUsNode": job.node_cpus,
            "MinMemoryNode": units.size(job.needs.get("mem", 0)),
            "MinTmpDiskNode": units.size(job.needs.get("disk", 0)),
        },
        {"Reservation": row["booking"]} if row["booking"] else {},
        {"Command": job.command or _NULL},
        {"WorkDir": job.folder or _NULL},
        *({name: path} for name, stream in files.items() if (path := job.file(stream))),
        {"TresPerNode": job.gres} if job.gres else {},
    ]
    return list(filter(None, record))


def of_node(node: SlurmNode, partitions: list[Partition]) -> Record:
    def tres(amounts: dict[str, float]) -> str:
        parts = {
            "cpu": math.ceil(amounts.get("cpu", 0)),
            "mem": amounts.get("mem") and units.size(amounts["mem"] // units.MIB * units.MIB),
            "gres/gpu": amounts.get("gpu") and f"{amounts['gpu']:g}",
        }
        return ",".join(f"{name}={value}" for name, value in parts.items() if value)

    return [
        {"NodeName": node.name, "CoresPerSocket": 1},
        {"CPUAlloc": node.used_cpus, "CPUEfctv": node.cpus, "CPUTot": node.cpus},
        {"AvailableFeatures": node.features},
        {"ActiveFeatures": node.features},
        {"Gres": node.gres()},
        {"NodeAddr": node.worker["address"] or node.name, "NodeHostName": node.name},
        {
            "RealMemory": node.mebibytes("mem"),
            "AllocMem": node.mebibytes("mem", used=True),
            "Sockets": node.cpus,
        },
        {
            "State": _NODE_STATES.get(node.state, node.state.upper()),
            "ThreadsPerCore": 1,
            "TmpDisk": node.mebibytes("disk"),
        },
        {"Partitions": ",".join(one.name for one in partitions if node in one.nodes)},
        {"CfgTRES": tres(node.total)},
        {"AllocTRES": tres(node.used)},
        *([] if node.usable else [{"Reason": node.reason}]),
    ]


def of_partition(partition: Partition) -> Record:
    return [
        {"PartitionName": partition.name},
        {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllowQos": "ALL"},
        {"Default": "YES" if partition.is_default else "NO"},
        {"MaxNodes": "UNLIMITED", "MaxTime": units.long_duration(partition.max_time_s), "MinNodes": 0},
        {"Nodes": units.host_list(node.name for node in partition.nodes) or _NULL},
        {
            "State": "UP",
            "TotalCPUs": sum(node.cpus for node in partition.nodes),
            "TotalNodes": len(partition.nodes),
        },
    ]
