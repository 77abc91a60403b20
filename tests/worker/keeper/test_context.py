"""A job runs as its submitter's shell would have run it, whatever started the server or ran before."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from dibs.model.errors import InvalidError
from dibs.system import process_limits
from tests.support.live_site import DIBS
from tests.support.requirements import lacking, program, root

PROBE = "nice; ulimit -S -t -v -d -f -n -s -c"


def in_shell(site, script, **env):
    """The script finds dibs as $0."""
    command = ["bash", "-ec", script, DIBS]
    done = subprocess.run(command, env=os.environ | site.env | env, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "setting",
    [
        "true",
        "ulimit -S -s 65536 -n 300 -c 0",
        "ulimit -S -t 600 -v 8000000 -d 7000000 -f 100000 -n 64 -s 1024",
        "renice -n 7 $$ > /dev/null",
    ],
)
def test_a_job_has_its_submitters_limits_and_niceness(shared, setting):
    own = in_shell(shared, f"{setting}; {PROBE}")
    assert in_shell(shared, f"{setting}; $0 run -- bash -c '{PROBE}'") == own


def test_a_call_and_a_clean_job_have_them_too(shared):
    code = "import dibs, os\nwith dibs.Client().executor() as pool: print(pool.submit(os.nice, 0).result())"
    script = f"nice -n 3 {sys.executable} -c '{code}'; nice -n 4 $0 run --clean-env nice"
    assert list(map(int, in_shell(shared, script).split())) == [os.nice(0) + 3, os.nice(0) + 4]


def test_the_limits_of_the_first_command_bind_no_later_job(cold):
    cpu = min(os.sched_getaffinity(0))
    held_back = f"choom -n 500 -- taskset -c {cpu} chrt --idle 0"
    in_shell(cold, f"ulimit -S -t 600 -v 8000000 -f 100000 -n 100 -s 4096; {held_back} $0 ls")
    probe = f"{PROBE}; chrt -p $$ | grep -o SCHED.*; nproc; cat /proc/self/oom_score_adj"
    assert in_shell(cold, f"$0 run -- bash -c '{probe}'") == in_shell(cold, probe)
    plain = cold.http().post("/v1/jobs", json={"command": ["bash", "-c", "ulimit -t; ulimit -s"]}).json()
    assert cold.client.job(plain["id"]).wait().logs() == "unlimited\n8192\n"


def test_root_undoes_the_niceness_of_the_first_command(cold):
    root("lower a niceness")
    in_shell(cold, "nice -n 15 $0 ls")
    done = cold.dibs("run", "nice")
    assert (done.stdout, done.stderr) == (f"{os.nice(0)}\n", "")


def test_what_the_system_does_not_let_be_undone_is_said(cold):
    unprivileged = "setpriv --bounding-set -sys_nice,-sys_resource" * (os.geteuid() == 0)
    in_shell(cold, f"ulimit -t 600 -u 3000 -e 0; nice -n 15 {unprivileged} $0 ls")
    done = cold.dibs("run", "bash", "-c", "ulimit -t")
    assert (
        done.stdout == "600\n" and f"run under nice {min(19, os.nice(0) + 15)}, ulimit -t 600" in done.stderr
    )
    assert "ulimit -t 600, ulimit -u 3000" in cold.dibs("doctor").stdout
    assert in_shell(cold, "ulimit -t 60 -u 3000; nice -n 19 $0 run true 2>&1") == b""


@pytest.mark.parametrize("text", ["nice=20", "stack=-1", "core", "nofile=1e3", "as=1 " * 300])
def test_limits_that_make_no_sense_are_refused(text):
    with pytest.raises(InvalidError, match="DIBS_ULIMITS"):
        process_limits.parse(text)


def test_a_job_sees_the_folder_by_the_name_that_its_shell_had(shared, tmp_path):
    Path("volume/project/sub").mkdir(parents=True)
    Path("link").symlink_to("volume/project")
    script = "cd link; $0 run printenv PWD; $0 run --cwd sub printenv PWD; $0 run --cwd .. printenv PWD"
    names = in_shell(shared, script).decode().split()
    assert names == [f"{tmp_path}/{name}" for name in ("link", "link/sub", "volume")]


def test_a_deleted_folder_matters_only_if_the_job_needs_it(shared, tmp_path):
    script = f"mkdir gone; cd gone; rmdir ../gone; $0 run --cwd {tmp_path} pwd; ! $0 run true 2>&1"
    folder, error, _ = in_shell(shared, script).decode().splitlines()
    assert folder == str(tmp_path) and "has been deleted" in error


@pytest.mark.parametrize(
    "how", ["run --shell ./script", "run --shell module", "run ./bare", "run --prepare module true", "shell"]
)
def test_exported_functions_reach_the_job(shared, how):
    for name, text in (("script", "#!/bin/bash\nmodule\n"), ("bare", "module\n")):
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    script = f"module() {{ echo $((6 * 7)); }}; export -f module; echo 'module; exit' | $0 {how}"
    assert b"42" in in_shell(shared, script, SHELL="/bin/bash", HOME=os.getcwd())


def test_exporting_a_function_does_not_change_what_a_line_of_shell_prints(shared):
    Path("noisy").write_text("echo sourced")
    Path("line").write_text("alias say=echo\nsay -n a{1,2}; echo 'b\\tc'; printenv BASH_ENV")
    exports = "f() { :; }; export -f f; export BASH_ENV=noisy"
    own = in_shell(shared, f'{exports}; /bin/sh -c "$(cat line)"')
    assert in_shell(shared, f'{exports}; $0 run --shell "$(cat line)"') == own


def test_python_adds_no_locale_of_its_own(shared):
    assert (
        in_shell(shared, "unset LC_ALL LC_CTYPE; LANG=C $0 run --shell 'echo ${LC_CTYPE-none}'") == b"none\n"
    )


def test_bytes_arrive_unchanged_whatever_the_locales_of_the_first_command_and_of_the_submitter(cold):
    if not Path("/usr/share/i18n/locales/de_DE").exists():
        lacking("the sources of locales are missing; install them with: sudo tests/install-programs")
    Path("locales").mkdir()
    subprocess.run([program("localedef"), "-i", "de_DE", "-f", "ISO-8859-1", "locales/latin"], check=True)
    latin = {"LOCPATH": os.path.abspath("locales"), "LC_ALL": "latin"}
    script = r"""export WORD=$'%s'; $0 run -- sh -c 'printf "$0 $WORD"' "$WORD" """
    assert in_shell(cold, script % r"caf\xe9", **latin) == b"caf\xe9 caf\xe9"
    assert in_shell(cold, script % r"caf\xc3\xa9", LC_ALL="C.UTF-8") == "café café".encode()


def test_a_mapped_file_is_not_counted_as_memory_but_shared_memory_is(shared):
    if subprocess.check_output(["stat", "-fc", "%T", "."]) == b"tmpfs\n":
        pytest.skip("files in this temporary folder are memory")
    with open("data", "wb") as file:
        file.truncate(200 << 20)
    touch = "; sum(m[i] for i in range(0, len(m), 4096)); time.sleep({})"
    mapping = "import mmap, time; f = open('data'); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)"
    job = shared.client.submit([sys.executable, "-c", mapping + touch.format(1)], mem="100MiB").wait()
    assert job.state == "succeeded" and job.info["attempts"][0]["peak_mem"] < 100 << 20
    sharing = "import mmap, time; m = mmap.mmap(-1, 200 << 20)" + touch.format(60)
    assert shared.client.submit([sys.executable, "-c", sharing], mem="100MiB").wait().reason == "memory"


def test_a_call_sees_nothing_that_an_earlier_call_changed(shared):
    def look():
        names = "CUDA_VISIBLE_DEVICES MODE KEPT"
        return subprocess.check_output(f"umask; nice; ulimit -n; printenv {names}; true", shell=True)

    def change(for_good):
        os.environ.update(CUDA_VISIBLE_DEVICES="1", MODE="debug")
        del os.environ["KEPT"]
        os.umask(0o077)
        if for_good:
            os.nice(1)
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    with shared.client.executor(env={"KEPT": "yes"}) as pool:
        first, pid = pool.submit(look).result(), pool.submit(os.getpid).result()
        for for_good in (False, True):
            pool.submit(change, for_good).result()
            assert pool.submit(look).result() == first
            assert (pool.submit(os.getpid).result() != pid) == for_good


def test_what_a_module_sets_as_it_is_imported_lasts_for_its_executor_alone(shared):
    Path("configured.py").write_text("import os\nos.environ['FLAGS'] = 'set'\n")
    code = f"import sys; sys.path.append({os.getcwd()!r}); import configured"
    with shared.client.executor() as pool, shared.client.executor() as other:
        other.submit(int).result()
        pool.submit(exec, code).result()
        assert [one.submit(os.getenv, "FLAGS").result() for one in (pool, other)] == ["set", None]
