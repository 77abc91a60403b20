"""Real MPI libraries under srun and mpirun, on two workers. Every one of them is kept to loopback."""

import subprocess
from pathlib import Path

import pytest

from tests.support.environments import environment
from tests.support.live_site import gate, until
from tests.support.requirements import lacking, program

PROGRAMS = Path(__file__).with_name("programs")
LOOPBACK = """
export UCX_LOG_LEVEL=fatal UCX_TLS=tcp,self,posix UCX_NET_DEVICES=lo FI_PROVIDER=tcp FI_TCP_IFACE=lo
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
"""
ALLREDUCE = """
import socket
from mpi4py.MPI import COMM_WORLD as world
total, workers = world.allreduce(world.rank), world.gather(socket.gethostname())
if world.rank == 0:
    print(total, *sorted(workers))
"""
ONE_WORLD = "6 node1 node1 node2 node2\n"


def build(source, folder, *flags):
    done = subprocess.run([program("gcc"), PROGRAMS / source, "-o", folder / "a.out", *flags], check=False)
    if done.returncode:
        lacking(f"{source} needs a library that is missing; install it with: sudo tests/install-programs")
    return folder / "a.out"


@pytest.fixture(scope="session")
def allreduce(tmp_path_factory):
    return build("allreduce.c", tmp_path_factory.mktemp("mpich"), "-DMPICH_ABI", "-l:libmpich.so.12")


def submit(site, header, body):
    Path("job.sh").write_text(f"#!/bin/bash\n#SBATCH -o out -e err {header}\n{LOOPBACK}{body}\n")
    return site.client.job(site.submit("--sbatch", "job.sh"))


def run(site, header, body):
    """Returns the script's output and errors."""
    submit(site, header, body).wait(timeout="150s")
    return Path("out").read_text(), Path("err").read_text()


def test_an_mpich_program_behind_a_wrapper_is_one_world_until_a_rank_aborts(twins, allreduce):
    body = f"""srun sh -c '"$0"; exit' {allreduce}; echo $?; srun -n2 {allreduce} abort; echo $?"""
    out, err = run(twins, "-N2 -n3", body)
    assert out == "3 ranks add up to 3\n0\n7\n" and "task 1 has aborted the MPI program" in err


@pytest.mark.soak
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rank_that_dies_or_never_joins_ends_the_step(twins, allreduce, nodes):
    body = f"""
    srun {allreduce} crash >/dev/null || echo failed
    srun bash -c '((SLURM_PROCID)) || exec {allreduce}'; echo $?
    srun -m cyclic {allreduce}; echo $?
    srun --mpi=none {allreduce} | uniq
    """
    out, err = run(twins, f"-N{nodes} -n3", body)
    assert out == "failed\n137\n3 ranks add up to 3\n0\n1 ranks add up to 0\n"
    # A rank that loses its connection to the dead one may abort first.
    assert "task 2 has ended without MPI_Finalize" in err or "has aborted" in err
    assert "the other tasks wait for it in MPI" in err


def test_without_python_other_programs_run_and_an_mpi_program_is_pointed_to_mpirun(twins, allreduce):
    body = f"export DIBS_PYTHON=/hidden; srun echo ran; srun sh -c '{allreduce}; true' || echo failed"
    out, err = run(twins, "-n2", body)
    assert out.startswith("ran\nran\n") and out.endswith("failed\n") and "add up" not in out
    assert "so srun has no PMI; use mpirun" in err


@pytest.mark.soak
def test_a_step_inside_a_task_is_a_world_of_its_own(twins, allreduce):
    out, _ = run(twins, "-n3", f"srun -n2 bash -c 'srun -n$((SLURM_PROCID * 2 + 1)) {allreduce}' | sort")
    assert out == "1 ranks add up to 0\n3 ranks add up to 3\n"


@pytest.mark.soak
def test_the_ranks_of_a_cancelled_job_keep_their_grace(twins):
    task = f"""
    echo cmd=init pmi_version=1 pmi_subversion=1 >&$PMI_FD; read -u $PMI_FD
    ((PMI_RANK)) && trap "sleep 1; touch saved; exit" TERM; echo >> ready; {gate("never")}
    """
    job = submit(twins, "-n2", f"trap wait TERM; srun bash -c '{task}' & wait")
    until(lambda: Path("ready").exists() and Path("ready").read_text() == "\n\n")
    job.cancel().wait()
    assert Path("saved").exists()


@pytest.mark.soak
def test_slurms_own_pmi_2_library_finds_the_other_ranks(twins, tmp_path):
    client = build("pmi2.c", tmp_path, "-l:libpmi2.so.0")
    out, _ = run(twins, "-N2 -n4", f"srun --mpi=pmi2 {client} | sort")
    assert out.splitlines() == [
        f"{rank} of 4 (vector,(0,2,2)) from-{(rank + 1) % 4} leader-{rank // 2 * 2}" for rank in range(4)
    ]


def with_library(site, library, body):
    Path("allreduce.py").write_text(ALLREDUCE)
    return run(site, "-w node[1-2] --ntasks-per-node=2", f"PATH=$PATH:{environment(library)}/bin\n{body}")


@pytest.mark.soak
def test_mpi4py_with_mpich_is_one_world(apart):
    body = f"srun {environment('mpich')}/bin/python allreduce.py"
    assert with_library(apart, "mpich", body) == (ONE_WORLD, "")


@pytest.mark.soak
@pytest.mark.parametrize("library", ["mpich", "openmpi4", "openmpi5"])
def test_mpirun_spreads_over_the_workers(apart, library):
    folder = environment(library) / "bin"
    out, err = with_library(apart, library, f"{folder}/mpirun {folder}/python allreduce.py")
    assert out == ONE_WORLD, err


@pytest.mark.soak
@pytest.mark.parametrize("library", ["openmpi4", "openmpi5"])
def test_open_mpi_under_srun_fails_and_points_to_mpirun(apart, library, tmp_path):
    folder = environment(library)
    out, err = with_library(apart, library, f"srun {folder}/bin/python allreduce.py || echo failed")
    assert out == "failed\n" and "mpirun" in err
    linked = build("allreduce.c", tmp_path, f"-I{folder}/include", f"-L{folder}/lib", "-lmpi")
    assert "cannot start the Open MPI program" in with_library(apart, library, f"srun {linked}")[1]


@pytest.mark.soak
@pytest.mark.parametrize("library", ["mpich", "openmpi4", "openmpi5"])
def test_the_ranks_of_mpirun_have_their_own_workers_gpus_and_the_scripts_variables(apart, library):
    """With three nodes, the step that starts mpirun's daemons has several tasks, and so has PMI itself."""
    Path("allreduce.py").write_text(ALLREDUCE)
    body = f"""PATH={environment(library)}/bin:$PATH
    OWN=set mpirun sh -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES $OWN' | sort
    mpirun python allreduce.py
    """
    out, err = run(apart, "-N3 --ntasks-per-node=1 --gpus-per-node=1", body)
    assert out == "node1 1 set\nnode2 2 set\nnode3 3 set\n3 node1 node2 node3\n", err
