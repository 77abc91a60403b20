"""Gets a machine its credential from the site, and saves the settings that its worker starts with."""

import os
import sys
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json
from msgspec.structs import replace

from dibs.cli.admin.start import next_start
from dibs.cli.common import given
from dibs.cli.render import output, phrases
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote
from dibs.config.settings import WorkerSettings, parse_setup
from dibs.model.access.tokens import parse_token
from dibs.model.errors import BusyError, InvalidError, NotAllowedError, error_context
from dibs.model.protocol.packets import PROTOCOL
from dibs.model.resources import amounts_to_json
from dibs.model.text.units import format_size
from dibs.system import daemon, visible_gpus
from dibs.system.home import Home, account_name, host_name, read_saved, save
from dibs.worker.keeper import journal, sandbox


def read_token(given: str) -> str:
    return sys.stdin.readline(65536) if given == "-" else given


def running(home: Home) -> int:
    """Counts the attempts that the keepers in a home have started and not finished."""
    names = os.listdir(home.keepers) if os.path.isdir(home.keepers) else []
    return sum(bool(journal.read(f"{home.keepers}/{n}").unfinished) for n in names if n.endswith(".journal"))


def prepare(top: Home, flags: dict[str, Any], yes: bool = False) -> tuple[Home, str]:
    """Saves the worker's settings, joining the site if needed, and returns the worker's home and name.

    Any flag besides `--join` and `--name` replaces all the flags of the last start.
    """
    home, token, wanted_name = Home(top.joined), flags.pop("join", None), parse_setup(flags).name
    last = _last(home)
    if token is None and last is None and os.path.exists(home.setup):
        raise InvalidError(f"{home.setup} is damaged", "add --join TOKEN to join again")
    if token is None and last is None:
        raise InvalidError(
            "this machine has not joined a site", "add --join TOKEN, as dibs server start prints it"
        )
    setup = last
    if setup is None or flags.keys() - {"name"}:
        setup = replace(parse_setup(flags), visible_devices=visible_gpus.listed())
    if last:
        setup = replace(setup, name=last.name, owner=last.owner, token=last.token, attachable=True)
    if daemon.holder(home.worker_lock):
        if (
            setup != last
            or wanted_name not in ("", setup.name)
            or (token and not _same_site(read_token(token), setup))
        ):
            raise BusyError(f"the worker {setup.name} is already running here", "run dibs worker stop first")
        return home, setup.name
    if last and setup != last:
        _confirm_start(last, setup, flags, yes)
    top.create()
    if setup.shared and setup.isolation:
        sandbox.prepare(home)
    if token is not None:
        setup = _enrolled(home, setup, read_token(token), wanted_name)
    elif wanted_name not in ("", setup.name):
        raise InvalidError(
            f"this machine has joined as {setup.name}", "add --join TOKEN to join under a new name"
        )
    home.create()
    save(home.setup, json.encode(setup))
    return home, setup.name


def _confirm_start(last: WorkerSettings, setup: WorkerSettings, flags: dict[str, Any], yes: bool) -> None:
    """Names the flags that a start leaves out, and warns if the worker loses GPUs."""
    if left_out := phrases.left_out_flags(_as_flags(last), flags):
        output.note(f"note: this start leaves out flags of the last: {left_out}")
    losses = next_start.gpu_losses(last, last.visible_devices, setup, setup.visible_devices)
    next_start.confirm(losses, yes, left_out and "to keep those flags, give them as well")


def _as_flags(setup: WorkerSettings) -> dict[str, Any]:
    """Returns the flags that give these settings. Only the parsed settings of a worker are saved."""
    size, usual = setup.size, WorkerSettings()
    amounts = amounts_to_json(tuple(size.amounts.items()))
    named = {name: phrases.amount(name, amount) for name, amount in amounts.items()}
    flags = {
        **{name: named.pop(name, None) for name in ("cpu", "mem", "disk")},
        "gpu_ids": None if size.gpu_ids is None else ",".join(size.gpu_ids),
        "gpu_mem": size.gpu_mem_bytes and format_size(size.gpu_mem_bytes),
        "resource": named,
        "swap": None if size.swap_bytes is None else format_size(size.swap_bytes),
        "prepare_slots": setup.prepare_slots != usual.prepare_slots and setup.prepare_slots,
        "accept": setup.kinds and ",".join(setup.kinds),
        "cache_size": setup.cache_bytes != usual.cache_bytes and format_size(setup.cache_bytes),
        "container_engine": setup.container_engine,
        "label": setup.labels,
        "shared": setup.shared,
        "no_isolation": not setup.isolation,
        "enforce": setup.enforce,
        "pause_gpus": setup.pause_gpus,
        "address": setup.address,
    }
    return given(flags)


def _last(home: Home) -> WorkerSettings | None:
    with suppress(DecodeError):
        return json.decode(read_saved(home.setup) or b"", type=WorkerSettings)
    return None


def _same_site(token: str, setup: WorkerSettings) -> bool:
    with error_context("--join"):
        return bool(setup.token and parse_token(token).fingerprint == parse_token(setup.token).fingerprint)


def _enrolled(home: Home, setup: WorkerSettings, token: str, wanted_name: str) -> WorkerSettings:
    with error_context("--join"):
        invitation = Remote(Home(os.path.dirname(home.path)), token)
    if (same_site := _same_site(token, setup)) and wanted_name in ("", setup.name):
        # The token may name servers that have moved since.
        own = invitation.ticket._replace(secret=parse_token(setup.token or "").secret).token()
        with suppress(NotAllowedError):
            Connection(home, remote=Remote(home, own)).call(requests.whoami())
            return replace(setup, token=own)
    if setup.token and not (same_site and wanted_name in ("", setup.name)) and running(home):
        raise BusyError(
            f"jobs of the worker {setup.name} are still running here",
            "dibs worker stop --cancel-jobs ends them",
        )
    name = wanted_name or (setup.name if same_site else host_name())
    request = requests.join_worker(PROTOCOL, name, exact=bool(wanted_name or same_site))
    granted = Connection(home, remote=invitation).call(request)
    if setup.token and not same_site:  # The ids of the old site's jobs mean nothing to the new one.
        os.rename(home.path, f"{home.path}-{os.urandom(4).hex()}")
    owner = granted["owner"] or account_name()
    return replace(setup, name=granted["name"], token=granted["token"], owner=owner, attachable=True)
