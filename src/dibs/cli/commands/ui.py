"""The `dibs ui` command, which opens the site's web pages through a local proxy."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import click

from dibs.cli.common import connect
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.system.home import account_name, save

_USUAL_PORT = 7421


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"The port to listen on, at 127.0.0.1.  [default: {_USUAL_PORT}, or any free port]",
)
@click.option("--no-browser", is_flag=True, help="Only print the link, and do not open a browser.")
def ui(port: int | None, no_browser: bool) -> None:
    """Open the site's web pages in a browser, signed in.

    The pages work until you stop this command.

    \b
    Examples:
      dibs ui
      dibs ui --port 8080 --no-browser
    """
    import uvloop

    from dibs.server.api import listener as http

    connection = connect()
    connection.call(requests.server_status())
    connection.close()
    listener = http.bind("127.0.0.1", *((_USUAL_PORT, 0) if port is None else (port,)))
    uvloop.run(_serve(connection, listener, not no_browser and _has_screen()))


def _has_screen() -> bool:
    """Whether a graphical browser can be opened. Python's fallback, a text browser, cannot run the pages."""
    local = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))) or sys.platform == "darwin"
    return bool(os.environ.get("BROWSER")) or (local and "SSH_CONNECTION" not in os.environ)


async def _serve(connection: Connection, listener: socket.socket, browse: bool) -> None:
    import asyncio
    import signal
    import threading

    from dibs.cli.commands.ui_proxy import CODE_S, Relay
    from dibs.server.api.listener import Http

    port = listener.getsockname()[1]
    opener = Path(connection.home.path, f"ui-{port}.html").absolute()

    def link(code: str) -> str:
        return f"http://127.0.0.1:{port}/#code={code}"

    def announce(code: str) -> None:
        with suppress(OSError):
            output.note(f"For another browser: {link(code)}")

    relay = Relay(connection.home, connection.remote, announce)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, relay.stopping.set)
    server = Http(relay)
    serving = asyncio.create_task(server.serve())
    try:
        await server.listen(listener)
        print(link(relay.code), flush=True)
        output.note(f"The link signs one browser in, within {CODE_S // 60} minutes. Press Ctrl-C to stop.")
        if browse:
            # Any account can read a browser's command line, so the code is passed in a private file.
            connection.home.create()
            save(str(opener), f'<meta http-equiv="refresh" content="0;url={link(relay.code)}">'.encode())
            threading.Thread(target=_open, args=(opener, port), daemon=True).start()
        else:
            _say_how_to_forward(port)
        await relay.stopping.wait()
    finally:
        server.should_exit = True
        await serving
        await relay.http.aclose()
        opener.unlink(missing_ok=True)
    if relay.refusal:
        raise relay.refusal


def _open(opener: Path, port: int) -> None:
    import webbrowser

    if not webbrowser.open(opener.as_uri()):
        _say_how_to_forward(port)


def _say_how_to_forward(port: int) -> None:
    forward = f"ssh -N -L {port}:127.0.0.1:{port} {account_name()}@{socket.gethostname()}"
    output.note(f"If your browser is on another machine, first run this there: {forward}")
