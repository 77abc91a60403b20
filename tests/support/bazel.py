"""Real Bazel, in a workspace that needs no network. `tests/install-soak-programs` installs it."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.environments import environment

RULES = """
def _part(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".txt")
    script = '{ echo "$1"; shift; /bin/cat "$@" /dev/null; } >"$0"'
    ctx.actions.run(
        executable = "/bin/sh",
        arguments = ["-c", script, out.path, ctx.label.name] + [one.path for one in ctx.files.srcs],
        inputs = ctx.files.srcs,
        outputs = [out],
    )
    return DefaultInfo(files = depset([out]))

part = rule(implementation = _part, attrs = {"srcs": attr.label_list(allow_files = True)})
"""
# Bazel's own module would fetch others, so an empty one takes its place.
OFFLINE = {
    "MODULE.bazel": 'module(name = "sample")\n',
    "tools/MODULE.bazel": 'module(name = "bazel_tools")\n',
    "registry/bazel_registry.json": "{}\n",
    "platform/BUILD": 'platform(name = "here", visibility = ["//visibility:public"])\n',
    ".bazelignore": "tools\n",
    ".bazelrc": """
common --registry=file://%workspace%/registry --repository_disable_download --lockfile_mode=off
common --override_repository=bazel_tools=%workspace%/tools --incompatible_autoload_externally=
build --host_platform=//platform:here --platforms=//platform:here --color=no --curses=no
try-import %workspace%/user.bazelrc
""",
}


class Bazel:
    """A workspace and its Bazel server, which `close` shuts down."""

    def __init__(self, folder):
        self._installed = environment("bazel")
        self.workspace, self._output_base = Path(folder, "workspace"), Path(folder, "output")
        self.write(OFFLINE)

    def write(self, files):
        for name, text in files.items():
            (path := self.workspace / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def write_parts(self, count, source="source\n"):
        """Writes `//parts:all_parts`, which joins the outputs of so many small actions."""
        build = f"""
load(":rules.bzl", "part")
[part(name = "p%d" % i, srcs = ["source.txt"]) for i in range({count})]
part(name = "all_parts", srcs = ["p%d" % i for i in range({count})])
"""
        self.write({"parts/rules.bzl": RULES, "parts/BUILD": build, "parts/source.txt": source})

    def use(self, site, *flags):
        """Sends later builds to a site, with the lines of `dibs bazelrc`."""
        self.write({"user.bazelrc": site.dibs("bazelrc", *flags).stdout})

    def spawn(self, *arguments):
        """Starts a command, whose stdout and stderr come as one stream."""
        # The package's `bazel` is a script that would start Java anew for every command.
        program = [self._installed / "bin/bazel-real", f"--output_user_root={self._installed}/share/bazel"]
        startup = [
            f"--output_base={self._output_base}",
            "--nohome_rc",
            "--nosystem_rc",
            "--max_idle_secs=300",
        ]
        return subprocess.Popen(
            [*program, *startup, *arguments],
            cwd=self.workspace,
            env=os.environ | {"JAVA_HOME": str(self._installed / "lib/jvm")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, status=0):
        """Runs a command, and returns what it printed."""
        command = self.spawn(*arguments)
        printed, _ = command.communicate()
        assert status in (None, command.returncode), (command.returncode, printed)
        return printed

    def output(self, name):
        return self.workspace / "bazel-bin" / name

    def close(self):
        self.run("shutdown")


def processes(printed):
    """How a build's actions were run, such as {"remote cache hit": 3, "internal": 1}."""
    summary = re.findall(r"INFO: \d+ process(?:es)?: (.*)\.", printed)[-1]
    return {how: int(count) for count, how in (one.split(" ", 1) for one in summary.split(", "))}
