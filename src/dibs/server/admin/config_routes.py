"""The routes that show, change and reload a server's settings, and the route that restarts the server.

A wrong value of a key that needs a restart can cut a site off from the network, and only someone on the
server's machine could then repair it. Such keys are therefore set and applied only from that machine.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any

from litestar import get, patch, post
from msgspec import Struct
from msgspec.structs import replace

from dibs.config import keys, load
from dibs.config.report import ConfigView, report
from dibs.model.errors import DibsError, InvalidError, NotAllowedError
from dibs.model.text.escaping import setting_text
from dibs.server.admin.routes import describe_server
from dibs.server.api import auth
from dibs.server.api.schemas import ServerView
from dibs.server.process import disk_reserve, preflight
from dibs.server.process.state import RequestContext, ServerProcess
from dibs.system import clock

log = logging.getLogger(__name__)

_REJOIN_MS = 3000
"""The longest that a reload waits for the workers to open new sessions with a rebuilt scheduler."""


class SettingChange(Struct, forbid_unknown_fields=True):
    key: str
    value: str | None
    """The value as it would be typed on a command line, or null to remove the key from the file."""


class Restart(Struct, forbid_unknown_fields=True):
    flags: dict[str, Any] | None = None
    """The flags to start with, in place of those that the server has."""


def _report(process: ServerProcess, applied: list[str]) -> ConfigView:
    others = [server.api for server in process.servers if server.id != process.id]
    return replace(report(process.home, process.start), applied=applied, other_servers=others)


def _check_on_machine(context: RequestContext, what: str) -> None:
    if not context.caller.local:
        hint = f"run the command there, with DIBS_HOME={context.process.home.path}"
        raise NotAllowedError(f"{what} only on the server's own machine", hint)


async def _reload(context: RequestContext) -> ConfigView:
    process = context.process
    home, start = process.home, process.start
    load.from_config(on_disk := load.read_config(home.config), start.flags, home.config)
    config = keys.reloaded(start.config or {}, on_disk)
    # The endpoint for traces may have come from the server's environment.
    settings = replace(
        load.from_config(config, start.flags, home.config), otlp_endpoint=process.settings.otlp_endpoint
    )
    await asyncio.to_thread(preflight.check_selectors, settings, process.settings)
    changes = keys.changed(start.flags, start.config or {}, config)
    if leader := process.leader:
        commit_loop = leader.commit_loop
        online = [name for name, worker in commit_loop.view.workers.items() if worker.online]

        def audit() -> None:
            for key, value in changes.items():
                context.audit("config.change", key, setting_text(value))

        await disk_reserve.with_reserve(home, partial(commit_loop.reconfigure, settings, audit))
    process.settings, process.start = settings, replace(start, config=config)
    with suppress(OSError):  # A full disk must not keep a limit from being applied.
        load.remember(home, process.start)
    if changes:
        log.info("%s reloaded the settings, which changed %s", context.caller.user, ", ".join(changes))
    if leader:
        # Otherwise the caller's next command, such as `dibs lease`, might find no worker online.
        deadline = clock.steady() + _REJOIN_MS
        while clock.steady() < deadline and not all(
            worker.online for worker in filter(None, map(commit_loop.view.workers.get, online))
        ):
            await asyncio.sleep(0.01)
    return _report(process, list(changes))


@get("/config")
async def show_config(context: RequestContext) -> ConfigView:
    """Get the settings of the server that answers, each with its source.

    Passwords are replaced by asterisks.
    """
    return _report(context.process, [])


@patch("/config")
async def set_config(context: RequestContext, data: SettingChange) -> ConfigView:
    """Change one key of the server's `config.toml`, and reload the file.

    A key that needs a restart can be set only from the server's own machine.
    """
    from dibs.config import edit

    process, path = context.process, edit.parse_key(data.key)
    if keys.needs_restart(path[0]):
        _check_on_machine(context, f"{path[0]} needs a restart, so it can be changed")

    def check(config: keys.Table) -> None:
        preflight.check_selectors(load.from_config(config, process.start.flags), process.settings)

    async with process.reconfiguring:
        await asyncio.to_thread(edit.change, process.home, path, data.value, check)
        return await _reload(context)


@post("/server/reload", status_code=200)
async def reload(context: RequestContext) -> ConfigView:
    """Read `config.toml` again, and apply every key that needs no restart.

    A file with an error changes nothing.
    """
    async with context.process.reconfiguring:
        return await _reload(context)


@post("/server/restart", status_code=202)
async def restart(context: RequestContext, data: Restart) -> ServerView:
    """Restart the server and its built-in worker, after checking its settings.

    Running jobs continue. New flags, and changed keys that need a restart, are accepted only from the
    server's own machine. The response describes the server as it was before the restart.
    """
    process = context.process
    home, start = process.home, process.start
    flags = start.flags if data.flags is None else data.flags
    if flags != start.flags:
        _check_on_machine(context, "the server's flags can be changed")
    if tables := [key for key in keys.MERGED_TABLES if not isinstance(flags.get(key, {}), dict)]:
        raise InvalidError(f"flags.{tables[0]}: expected a table")
    settings = load.from_config(config := load.read_config(home.config), flags, home.config)
    if waiting := list(filter(keys.needs_restart, keys.changed(start.flags, start.config or {}, config))):
        _check_on_machine(context, f"this restart would change {', '.join(waiting)}, which can be done")
    await asyncio.to_thread(preflight.check, home, settings, process.settings)
    if leader := process.leading:
        with suppress(DibsError):  # A restart must be possible while the database takes no writes.
            await leader.commit_loop.transact(
                partial(context.audit, "server.restart", process.worker, ", ".join(waiting))
            )
    log.info("restarting, as %s asked", context.caller.user)
    process.stop(next_flags=flags)
    return describe_server(context)


routers = [auth.routes("site", auth.ADMINS, [show_config, set_config, reload, restart])]
