"""`dibs ssh-config`, and the `dibs ssh-proxy` that the configuration has `ssh` run."""

import os
import shlex
import signal
import socket
import sys
import threading
from contextlib import suppress

import click

from dibs.cli.common import connect
from dibs.cli.render import output
from dibs.client.tunnels.standard_streams import write_all
from dibs.model.errors import InvalidError
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES
from dibs.model.text.escaping import quote_short

_DOMAIN = ".dibs"
_SITE_VARIABLES = ("DIBS_HOME", "DIBS_NAMESPACE", "XDG_STATE_HOME")
_BLOCK = """\
Host *{domain}
    ProxyCommand {command} %h
    # The SSH server is that command itself, which checks the site's certificate. Its key is new each time.
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR"""


@click.command("ssh-config")
def ssh_config() -> None:
    """Print a block for ~/.ssh/config that lets ssh into jobs.

    With the block in place, `ssh 12.dibs` lands inside job or lease 12, and `ssh 12.3.dibs` inside a task.
    scp, sftp, rsync and editors' remote modes work too. No keys are needed, and no sshd on the workers.

    \b
    Example:
      dibs ssh-config >> ~/.ssh/config
    """
    # An editor starts ssh without the variables and the PATH of the user's shell.
    given = {name: os.environ[name] for name in _SITE_VARIABLES if os.environ.get(name)}
    if "DIBS_HOME" in given:
        given["DIBS_HOME"] = os.path.abspath(os.path.expanduser(given["DIBS_HOME"]))
    words = [*["env"] * bool(given), *map("=".join, given.items()), sys.executable, "-P", "-m", "dibs"]
    if not (command := shlex.join([*words, "ssh-proxy"])).isprintable():
        raise InvalidError(f"ssh's configuration cannot hold the command {quote_short(command)}")
    click.echo("\n" + _BLOCK.format(domain=_DOMAIN, command=command.replace("%", "%%")))
    if os.environ.get("DIBS_TOKEN"):
        output.note("note: an editor may not see DIBS_TOKEN; save the token with dibs login")


@click.command("ssh-proxy")
@click.argument("host")
def ssh_proxy(host: str) -> None:
    """Serve SSH for one job on standard input and output.

    ssh runs this command as the ProxyCommand that `dibs ssh-config` prints.

    \b
    Example:
      ssh -o ProxyCommand='dibs ssh-proxy %h' 12.dibs
    """
    import uvloop

    from dibs.client.tunnels import ssh_server

    # ssh sends HUP as it exits, and Ctrl-C is for ssh to act on. Either way, the input then ends.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    uvloop.run(ssh_server.serve(connect(may_start=False), host.removesuffix(_DOMAIN), _socket_to_stdio))


def _socket_to_stdio() -> socket.socket:
    """Returns a socket that threads join to the standard streams, since the SSH library takes no pipes."""
    ours, theirs = socket.socketpair()

    def copy(source: int, target: int) -> None:
        with suppress(OSError):
            while data := os.read(source, BLOCK_BYTES):
                write_all(target, data)
        with suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)

    for ends in ((0, ours.fileno()), (ours.fileno(), 1)):
        threading.Thread(target=copy, args=ends, daemon=True).start()
    return theirs
