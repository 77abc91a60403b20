"""The `dibs doctor` command, which prints the findings of the checks."""

import click

from dibs.cli.common import json_option
from dibs.cli.render import output
from dibs.model.text.escaping import plural
from dibs.system.home import Home


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check this machine and its site, and say how to fix what is wrong.

    The checks cover the settings, database, sockets, disk, clocks, NATS, GPUs and versions. A test job is
    run on the site or, if no server is running, on a temporary one. Nothing else is changed.

    The exit status is 1 if there is a problem, and 0 if there are only warnings.

    \b
    Example:
      dibs doctor
    """
    from dibs.cli.doctor.checks import examine

    findings = examine(Home())
    problems = sum(one.level == "problem" for one in findings)
    if as_json:
        output.as_json({"ok": not problems, "findings": [one._asdict() for one in findings]})
        return int(bool(problems))
    for one in findings:
        output.say(f"{one.level:<8} {one.check:<9} {one.message}")
        if one.remedy:
            output.say(f"{'':<18} fix: {one.remedy}")
    warnings = sum(one.level == "warning" for one in findings)
    output.say(f"{plural(problems, 'problem')}, {plural(warnings, 'warning')}")
    return int(bool(problems))
