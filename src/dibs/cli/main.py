"""The entry point of the `dibs` command. It imports only the module of the subcommand that is run."""

import signal
import sys
from importlib import import_module
from typing import Any

import click

import dibs
from dibs.cli.render import output
from dibs.cli.repeated_flags import note_repeats
from dibs.client import command_line
from dibs.model.errors import DibsError

_SECTIONS = {
    "Run jobs": {
        "submit": "commands.jobs.submit",
        "run": "commands.jobs.submit",
        "rerun": "commands.jobs.rerun",
        "wait": "commands.jobs.wait",
        "logs": "commands.jobs.logs",
        "fetch": "commands.jobs.fetch",
        "bazelrc": "commands.bazelrc",
        "notify": "admin.notify",
    },
    "Inspect jobs": {
        "ls": "commands.jobs.inspect",
        "show": "commands.jobs.inspect",
        "why": "commands.jobs.inspect",
        "stats": "commands.stats",
        "queue": "commands.queue",
    },
    "Get inside a job": {
        **dict.fromkeys(("exec", "forward"), "commands.interactive.tunnels"),
        **dict.fromkeys(("ssh-config", "ssh-proxy"), "commands.interactive.ssh"),
    },
    "Watch the site": {"ui": "commands.ui", "top": "commands.top", "events": "admin.events"},
    "Change jobs": dict.fromkeys(
        ("cancel", "retry", "hold", "unhold", "pause", "resume", "update", "requeue"), "commands.jobs.modify"
    ),
    "Lease and book": {
        "offers": "commands.claims.lease",
        "lease": "commands.claims.lease",
        "shell": "commands.interactive.shell",
        "attach": "commands.interactive.shell",
        "book": "commands.claims.book",
    },
    "Administer the site": {
        "server": "admin.server",
        "config": "admin.config",
        "worker": "admin.worker",
        "peer": "admin.peer",
        "user": "admin.user",
        **dict.fromkeys(("token", "login", "logout"), "admin.token"),
        **dict.fromkeys(("quota", "group"), "admin.quota"),
        **dict.fromkeys(("usage", "prune"), "admin.history"),
        "backup": "admin.backup",
        "doctor": "doctor.command",
        "simulate": "commands.simulate",
        "slurm": "commands.slurm",
        "completion": "commands.completion",
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}
_OWN_FAILURE = 125
"""The exit status of `run`, `shell` and `exec` when dibs itself fails, as every other is the job's."""


class _Commands(click.Group):
    """The top-level group, which imports each subcommand on demand and lists them in sections."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            from dibs.model.text.foreign_names import command_hint

            hint = command_hint(name, _MODULES)
            ctx.fail(f"there is no command {name!r}" + (f"; {hint}" if hint else ""))
        command: click.Command = getattr(import_module(f"dibs.cli.{_MODULES[name]}"), name.replace("-", "_"))
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing and sum(word.startswith("-") for word in rest) > 1:
            note_repeats(command, rest)
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                commands = ((name, self.get_command(ctx, name)) for name in names)
                formatter.write_dl([(name, one.get_short_help_str(70)) for name, one in commands if one])


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(dibs.__version__, message="dibs %(version)s")
def cli() -> None:
    """Queue jobs on machines that you share.

    The first command that you run starts a personal server. `dibs COMMAND --help` describes a command. In
    options, D is a duration, such as 90s or 1h30m, and SIZE is a size, such as 512MiB or 4GiB.

    \b
    Examples:
      dibs run --cpu 4 -- make -j4
      dibs submit --gpu 1 --time 2h -- python train.py
      dibs submit --each-line files.txt -- gzip {}
      dibs ls
    """


def _with_flag_as_typed(error: DibsError) -> DibsError:
    """Turns `max_queued: ...` into `--max-queued: ...` if that flag is on the command line.

    The code that checks a value names its field, since the value may also come from a file or from Python.
    """
    field, _, cause = error.message.partition(": ")
    flag = f"--{field.replace('_', '-')}"
    if cause and any(word.partition("=")[0] == flag for word in sys.argv[1:]):
        return DibsError(f"{flag}: {cause}", error.hint)
    return error


def _usage_message(error: click.ClickException) -> str:
    """Answers an unknown flag by its meaning in other schedulers, where click would go by its spelling."""
    if isinstance(error, click.MissingParameter):  # click puts each choice on a line of its own.
        return " ".join(error.format_message().split())
    if not (isinstance(error, click.NoSuchOption) and error.ctx):
        return error.format_message()
    from dibs.model.text.foreign_names import option_meant

    flags = [flag for option in error.ctx.command.get_params(error.ctx) for flag in option.opts]
    known = [flag[2:] for flag in flags if flag.startswith("--")]
    meant = option_meant(error.option_name.lstrip("-").replace("_", "-"), known)
    return f"there is no flag {error.option_name}" + (f"; did you mean --{meant}?" if meant else "")


def _run() -> Any:
    own_failure = _OWN_FAILURE if sys.argv[1:2] in (["run"], ["shell"], ["attach"], ["exec"]) else None
    try:
        status = cli.main(prog_name="dibs", standalone_mode=False)
        sys.stdout.flush()
        return status
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        output.error(DibsError(_usage_message(error), context and f"see {context.command_path} --help"))
        return own_failure or error.exit_code
    except DibsError as error:
        output.error(_with_flag_as_typed(error))
        return own_failure or error.exit_status
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except OSError as error:
        command_line.discard_stdout()
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        output.error(DibsError(str(error)))
        return own_failure or 1


def main() -> None:
    command_line.run_and_exit(_run, output.note, connects=sys.argv[1:2] != ["--version"])
