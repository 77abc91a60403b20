"""The launchers of Slurm's commands, and what they all share."""

import asyncio
import os
import subprocess

import pytest

import dibs
from dibs.integrations.slurm import ids, states
from dibs.integrations.slurm.install import install
from dibs.integrations.slurm.main import COMMANDS, run
from dibs.integrations.slurm.options import OptionTable, comma_list
from dibs.providers.slurm import Slurm
from dibs.system import slurm_launchers


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_installed_commands_run_and_can_be_installed_again(cold, tmp_path):
    folder = tmp_path / "a b"
    install(str(folder))
    assert "export PATH=" in cold.dibs("slurm", "install", folder).stderr
    assert sorted(os.listdir(folder)) == sorted(COMMANDS)
    hosts = subprocess.check_output([folder / "scontrol", "show", "hostnames", "n[08-10]"], text=True)
    assert hosts == "n08\nn09\nn10\n"


def test_a_real_slurm_is_named_and_never_replaced(tmp_path, monkeypatch):
    program(tmp_path / "real/scontrol", "echo real")
    monkeypatch.setenv("PATH", f"{tmp_path}/own:{tmp_path}/real")
    (note,) = install("own")
    assert f"a real Slurm is in {tmp_path}/real" in note
    with pytest.raises(dibs.InvalidError, match="scontrol exists, and dibs did not write it"):
        install("real")
    assert os.listdir("real") == ["scontrol"]
    assert "echo real" in (tmp_path / "real/scontrol").read_text()


def test_the_provider_passes_over_the_launchers(tmp_path, monkeypatch):
    slurm_launchers.write(str(tmp_path), ["squeue"])
    program(tmp_path / "real/squeue", "echo '7|PENDING|1:00|dibs-site-a|None'")
    (of_script := tmp_path / "dibs-sbatch.a1B2c3").mkdir()
    program(of_script / "bin/squeue", "exit 1")
    monkeypatch.setenv("PATH", f"{of_script}/bin:{tmp_path}:{tmp_path}/real")
    assert [one.name for one in asyncio.run(Slurm("site").mine())] == ["a"]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(dibs.DibsError, match="Slurm's own is not on the server's PATH"):
        asyncio.run(Slurm("site").mine())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_a_version_and_names_an_unknown_option(name, capsys):
    assert [run(name, [option]) for option in ("--version", "--help", "--bogus")] == [0, 0, 1]
    out, err = capsys.readouterr()
    assert out.startswith(f"slurm 22.05.8 (dibs {dibs.__version__})\nUsage: {name}")
    assert err.startswith(f"{name}: error: ") and "--bogus" in err


TABLE = OptionTable("noheader/h nodes= format/o= jobs/j?", {"clusters/M=": "use one site"}, {"job": "jobs"})


@pytest.mark.parametrize(
    ("line", "options", "operands"),
    [
        ("-ho %i", {"noheader": "", "format": "%i"}, []),
        ("a -o%i --noh b", {"noheader": "", "format": "%i"}, ["a", "b"]),
        ("--format -h --job=3 -", {"format": "-h", "jobs": "3"}, ["-"]),
        ("-j 3 -- -h", {"jobs": ""}, ["3", "-h"]),
    ],
)
def test_options_are_read_as_getopt_reads_them(line, options, operands):
    assert TABLE.parse(line.split())[:2] == (options, operands)


def test_the_first_operand_can_end_the_options():
    assert TABLE.parse(["-h", "a", "-M", "--"], options_first=True).operands == ["a", "-M", "--"]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("-M x", "does not support --clusters"),
        ("--no", "could be --nodes or --noheader"),
        ("--noheader=1", "takes no value"),
        ("-ho", "--format needs a value"),
        ("-hz", "no option '-z'"),
    ],
)
def test_a_wrong_option_is_named(line, error):
    with pytest.raises(dibs.InvalidError, match=error):
        TABLE.parse(line.split())


def test_ids():
    found = [ids.parse(one).in_dibs() for one in comma_list("18,18_5,18_[1-2,7%2],18_*,18.batch")]
    assert found == [["18"], ["18.5"], ["18.1", "18.2", "18.7"], ["18"], ["18"]]
    assert ids.parse("1000005003").in_dibs() == ["1000005003"]
    assert ids.index_list([range(1, 3), range(3, 4), range(7, 8), range(10, 31, 10)]) == "1-3,7,10-30:10"
    for text in ("", "0", "x", "18_", "18_[3-1]", "-1"):
        with pytest.raises(dibs.InvalidError, match="Invalid job id"):
            ids.parse(text)


def test_states():
    assert states.parse("pd,Running") == {"PENDING", "RUNNING"}
    assert states.from_dibs("failed", "timeout") == "TIMEOUT"
    with pytest.raises(dibs.InvalidError, match="did you mean 'RUNNING'"):
        states.parse("runing")
