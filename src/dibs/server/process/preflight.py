"""Checks, before a server is stopped or its file is changed, that a server could start with new settings."""

import os
from importlib.util import find_spec

from dibs.config.settings import Settings
from dibs.model.errors import DibsError, InvalidError, error_context
from dibs.model.monitoring import trace_context
from dibs.system.home import Home


def check(home: Home, new: Settings, running: Settings | None) -> None:
    """Raises InvalidError if `new` needs a program, an address or a store that cannot be used here.

    What a `running` server already uses is not checked, since that server holds its address, and may have
    another PATH than the caller.
    """
    old = running or Settings()
    if new.fleet and not old.fleet:
        from dibs.server.process import nats_server

        nats_server.program()
    check_selectors(new, running)
    if new.otlp_endpoint and not old.otlp_endpoint:
        trace_context.check_installed()
    try:
        if new.listen and new.listen != old.listen:
            _check_address(new.listen, old.listen)
        if new.remote_execution and new.remote_execution != old.remote_execution:
            check_bazel_extra()
            _check_address(new.remote_execution, old.remote_execution)
        if new.store and new.store != old.store:
            from dibs.store.db.connect import open_database

            open_database(new.store, migrate=False).close()
        if new.file_store and new.file_store != old.file_store:
            _check_file_store(home, new.file_store)
    except DibsError as error:
        raise InvalidError(error.message, error.hint) from None


def check_selectors(new: Settings, running: Settings | None) -> None:
    """Raises InvalidError if a selector that is not yet in use does not load. This blocks."""
    if names := set(new.policy.selectors).difference(running.policy.selectors if running else ()):
        from dibs.server.selectors import plugin

        plugin.check_loads(new, names)


def check_bazel_extra() -> None:
    if not all(map(find_spec, ("grpc", "google", "google.protobuf"))):
        raise InvalidError(
            "remote execution needs the bazel extra", "install dibs with it: pip install '.[bazel]'"
        )


def _check_address(new: tuple[str, int], held: tuple[str, int] | None) -> None:
    from dibs.server.api.listener import bind

    host, port = new
    bind(host, 0 if held and held[1] in (0, port) else port).close()


def _check_file_store(home: Home, location: str) -> None:
    if location.startswith("s3://"):
        from dibs.server.files.store import backend

        backend(home, location)
        return
    folder = location
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    with error_context("file_store"):
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
            raise InvalidError(f"{folder} is not a folder in which this account can write")
