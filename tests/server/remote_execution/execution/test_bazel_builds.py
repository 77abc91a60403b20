"""Real Bazel, with two workers that share no folder with it or with each other."""

import os
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support.bazel import Bazel, processes
from tests.support.environments import environment
from tests.support.fleet import Fleet, worker_pid
from tests.support.live_site import gate, kill, until

pytestmark = pytest.mark.soak

RULES = """
def _shell(ctx):
    outputs = [ctx.actions.declare_file(name) for name in ctx.attr.files]
    outputs += [ctx.actions.declare_directory(name) for name in ctx.attr.folders]
    outputs += [ctx.actions.declare_symlink(name) for name in ctx.attr.links]
    ctx.actions.run(
        executable = "/bin/sh",
        arguments = ["-c", "cd %s; %s" % (outputs[0].dirname, ctx.attr.script)],
        inputs = ctx.files.srcs,
        outputs = outputs,
        mnemonic = "Shell",
    )
    return DefaultInfo(files = depset(outputs))

def _shell_test(ctx):
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(script, "#!/bin/sh\\n" + ctx.attr.script, is_executable = True)
    return DefaultInfo(executable = script, runfiles = ctx.runfiles(files = ctx.files.srcs))

_COMMON = {"script": attr.string(), "srcs": attr.label_list(allow_files = True)}
_OUTPUTS = {name: attr.string_list() for name in ("files", "folders", "links")}
shell = rule(implementation = _shell, attrs = _COMMON | _OUTPUTS)
shell_test = rule(implementation = _shell_test, attrs = _COMMON, test = True)
"""
# What Bazel needs in order to run a test. Its own package for that would fetch other modules.
TEST_TOOLS = """
load(":default_test_toolchain.bzl", "empty_toolchain")
package(default_visibility = ["//visibility:public"])
toolchain_type(name = "default_test_toolchain_type")
empty_toolchain(name = "empty")
toolchain(name = "toolchain", toolchain = ":empty", toolchain_type = ":default_test_toolchain_type")
filegroup(name = "test_xml_generator", srcs = ["generate-xml.sh"])
[filegroup(name = name, srcs = ["test-setup.sh"]) for name in ("runtime", "test_setup")]
UNUSED = ["test_wrapper", "xml_writer", "collect_coverage", "coverage_support", "coverage_report_generator"]
[filegroup(name = name, srcs = ["dummy.sh"]) for name in UNUSED]
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with closing(Fleet(tmp_path_factory.mktemp("lab"))) as lab:
        lab.server("--remote-execution", "127.0.0.1:0", "--worker-timeout", "5s")
        lab.workers = {name: lab.worker(name) for name in ("atlas", "borg")}
        yield lab


@pytest.fixture(scope="module")
def bazel(lab):
    with closing(Bazel(lab.folder)) as bazel:
        (tools,) = environment("bazel").glob("share/bazel/install/*/embedded_tools/tools/test")
        copied = "test-setup.sh", "generate-xml.sh", "dummy.sh", "default_test_toolchain.bzl"
        bazel.write({f"tools/tools/test/{name}": (tools / name).read_text() for name in copied})
        for script in bazel.workspace.glob("tools/tools/test/*.sh"):
            script.chmod(0o755)
        bazel.write({"tools/tools/test/BUILD": TEST_TOOLS, "rules.bzl": RULES, "BUILD": ""})
        bazel.use(lab.leader)
        yield bazel


def package(bazel, name, *targets):
    bazel.write({f"{name}/BUILD": "\n".join(['load("//:rules.bzl", "shell", "shell_test")', *targets])})


def run_tests(bazel, *arguments, status=0):
    toolchain = "--extra_toolchains=@bazel_tools//tools/test:toolchain"
    return bazel.run("test", toolchain, "--test_output=errors", *arguments, status=status)


def actions(lab, name):
    return lab.leader.json("ls", "--all", "--name", name)


def test_a_build_uses_both_workers_and_the_next_one_only_the_cache(lab, bazel):
    bazel.write_parts(30)
    assert processes(bazel.run("build", "//parts:all_parts"))["remote"] == 31
    built = bazel.output("parts/all_parts.txt").read_text()
    assert built.count("source") == 30
    assert {job["worker"] for job in actions(lab, "Action //parts:*")} == {"atlas", "borg"}
    bazel.run("clean")
    assert processes(bazel.run("build", "//parts:all_parts"))["remote cache hit"] == 31
    assert bazel.output("parts/all_parts.txt").read_text() == built
    assert len(actions(lab, "Action //parts:*")) == 31 and lab.leader.json("ls", "--all") == []


def test_tests_pass_fail_and_time_out(bazel):
    package(
        bazel,
        "checks",
        'shell(name = "data", files = ["data.txt"], script = "echo 42 >data.txt")',
        'shell_test(name = "passes", srcs = [":data"], script = "grep 42 checks/data.txt")',
        'shell_test(name = "fails", script = "echo expected 43; exit 1")',
        'shell_test(name = "hangs", script = "echo about to hang; sleep 60")',
    )
    assert "1 test passes" in run_tests(bazel, "//checks:passes")
    assert (bazel.workspace / "bazel-testlogs/checks/passes/test.log").read_text().endswith("42\n")
    assert "expected 43" in run_tests(bazel, "//checks:fails", status=3)
    printed = run_tests(bazel, "--test_timeout=2", "//checks:hangs", status=3)
    assert "TIMEOUT in" in printed and "about to hang" in printed, printed


def test_a_failure_and_an_unknown_property_say_why(bazel):
    package(
        bazel,
        "bad",
        'shell(name = "fails", files = ["a"], script = "echo no such header >&2; exit 7")',
        'shell(name = "odd", files = ["c"], script = ": >c", exec_properties = {"colour": "red"})',
    )
    printed = bazel.run("build", "//bad:fails", status=1)
    assert "(Exit 7)" in printed and "\nno such header\n" in printed and "dibs job" in printed, printed
    assert "no worker has the label 'colour'" in bazel.run("build", "//bad:odd", status=34)


def test_folders_and_links_are_outputs_and_then_inputs(bazel):
    script = "mkdir -p d/e; echo echo hi >d/e/tool; chmod +x d/e/tool; ln -s e/tool d/in; ln -s d/e/tool link"
    package(
        bazel,
        "kinds",
        f'shell(name = "made", folders = ["d"], links = ["link"], script = "{script}")',
        'shell(name = "used", srcs = [":made"], files = ["out"], script = "(d/in; ./link) >out")',
    )
    assert processes(bazel.run("build", "//kinds:all"))["remote"] == 2
    assert bazel.output("kinds/out").read_text() == "hi\nhi\n"
    assert os.readlink(bazel.output("kinds/link")) == "d/e/tool"
    assert os.access(bazel.output("kinds/d/e/tool"), os.X_OK)


def start_gated(lab, bazel, name):
    """Starts a build whose one action runs until the file `go` exists. Returns the command and the job."""
    script = f"echo run >>{Path.cwd()}/runs; {gate(Path.cwd() / 'go')}; echo built >out"
    package(bazel, name, f'shell(name = "{name}", files = ["out"], script = "{script}")')
    command = bazel.spawn("build", f"//{name}")
    until(Path("runs").exists, 120)
    return command, until(lambda: actions(lab, f"Shell //{name}:*")[0])


def finish_gated(bazel, command, name):
    """Returns how often the action ran."""
    Path("go").touch()
    printed, _ = command.communicate(timeout=90)
    assert command.returncode == 0 and bazel.output(f"{name}/out").read_text() == "built\n", printed
    return len(Path("runs").read_text().split())


def test_a_build_survives_a_restart_of_the_server(lab, bazel):
    command, job = start_gated(lab, bazel, "restart")
    lab.leader.dibs("server", "restart")
    assert finish_gated(bazel, command, "restart") == 1
    assert [one["id"] for one in actions(lab, "Shell //restart:*")] == [job["id"]]


def test_cancelling_a_builds_actions_stops_the_build(lab, bazel):
    command, job = start_gated(lab, bazel, "cancel")
    lab.leader.dibs("cancel", "--build", job["build"])
    printed, _ = command.communicate(timeout=30)
    assert f"Invocation ID: {job['build']}" in printed and "was cancelled by" in printed, printed
    assert command.returncode and len(actions(lab, "Shell //cancel:*")) == 1


def test_a_build_survives_the_death_of_a_worker(lab, bazel):
    command, job = start_gated(lab, bazel, "death")
    worker = psutil.Process(worker_pid(site := lab.workers[job["worker"]]))
    kill(*site.everything(), *(child.pid for child in worker.children(recursive=True)))
    until(lambda: Path("runs").read_text() == "run\nrun\n", 60)
    assert finish_gated(bazel, command, "death") == 2
    first, second = lab.leader.json("show", job["id"])["attempts"]
    assert first["reason"] == "lost" and second["worker"] != first["worker"]
