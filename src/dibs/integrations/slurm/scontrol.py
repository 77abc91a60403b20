"""The `scontrol` command."""

import os

from dibs.integrations.sbatch import values
from dibs.integrations.slurm import console
from dibs.integrations.slurm.options import OptionTable
from dibs.model.errors import InvalidError

USAGE = """
Usage: scontrol show hostnames [LIST]
"""
_OPTIONS = OptionTable("")


def main(argv: list[str]) -> int:
    words = _OPTIONS.parse(argv).operands
    if words[:2] not in (["show", "hostnames"], ["show", "hostname"]):
        raise InvalidError(f"dibs does not support scontrol {' '.join(words[:2])}")
    for host in values.hosts(words[2] if words[2:] else os.environ.get("SLURM_JOB_NODELIST", "")):
        console.say(host)
    return 0
