"""The `dibs bazelrc` command, which prints the options that send Bazel's actions to the site."""

import os
import shlex
from hashlib import sha256

import click

from dibs.cli.common import connect
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.leader_discovery import Remote
from dibs.system.home import save

_ACTIONS_PER_CPU = 4
"""Bazel keeps more actions in flight than there are CPUs, since each also spends time in transfers."""
_FEWEST_ACTIONS, _MOST_ACTIONS = 16, 1000
_NO_WORKER = (
    "note: no worker runs your jobs at present, so Bazel may wait for ever; "
    "run dibs worker attach on a worker's machine, and then dibs bazelrc again"
)


@click.command()
@click.option(
    "--cache-only", is_flag=True, help="Run actions on this machine, and use the site only as a cache."
)
def bazelrc(cache_only: bool) -> None:
    """Print the lines that make Bazel build on this site.

    The site's server must have been started with --remote-execution. The lines hold your token, so keep
    them out of version control.

    \b
    Examples:
      (umask 077; dibs bazelrc > user.bazelrc)
      bazel --bazelrc=user.bazelrc test //...
    """
    connection = connect()
    access, home = connection.call(requests.build_access()), connection.home
    token = connection.remote.ticket.token() if isinstance(connection.remote, Remote) else access["token"]
    certificate = access["certificate"].encode()
    home.create()
    # Each site has a file of its own, so that the lines for one still work after a login to another.
    save(path := os.path.join(home.path, f"site-{sha256(certificate).hexdigest()[:12]}.crt"), certificate)
    options = [
        f"--remote_{'cache' if cache_only else 'executor'}=grpcs://{access['address']}",
        f"--tls_certificate={path}",
        f"--remote_header=authorization=Bearer {token}",
        # These retries outlast a restart of the server.
        "--remote_retries=30",
        "--remote_retry_max_delay=5s",
    ]
    if not cache_only:
        options.append(
            f"--jobs={min(max(_ACTIONS_PER_CPU * access['cpus'], _FEWEST_ACTIONS), _MOST_ACTIONS)}"
        )
    for option in options:
        output.say(f"build {shlex.quote(option)}")
    if not (cache_only or access["cpus"]):
        output.note(_NO_WORKER)
