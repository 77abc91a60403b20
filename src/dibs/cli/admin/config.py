"""The `dibs config` commands, which show, check and change a server's settings."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click

from dibs.cli.common import json_option, which_site
from dibs.cli.render import output
from dibs.client.http import autostart, requests, upgrade
from dibs.client.http.connection import Connection
from dibs.model import errors
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import setting_text
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.answers import ConfigJson, SettingJson

_key_argument = click.argument("key")


@click.group()
def config() -> None:
    """Show, check or change the server's settings. For admins.

    The settings are the keys of config.toml in the server's home. A flag of `dibs server start` overrides
    the key of the same name. None of these commands starts a server.

    \b
    Examples:
      dibs config show
      dibs config set default_time 12h
    """


def can_answer(connection: Connection) -> bool:
    """Whether a server is running that can report its settings, which dibs 0.1.0 cannot."""
    home = connection.home
    return bool(connection.remote) or (
        autostart.is_serving(home) and upgrade.older_version(home.server_lock) != "0.1.0"
    )


def _report(connection: Connection) -> ConfigJson:
    if can_answer(connection):
        return connection.call(requests.config())
    from msgspec import to_builtins

    from dibs.config.report import report

    found: ConfigJson = to_builtins(report(connection.home, None))
    return found


def _is_overridden(setting: SettingJson) -> bool:
    in_file = setting["file_value"]
    return (
        setting["source"] == "flag"
        and in_file is not None
        and setting_text(in_file) != setting_text(setting["value"])
    )


def _note(setting: SettingJson) -> str | None:
    if setting["pending"]:
        later = "the default" if setting["file_value"] is None else setting_text(setting["file_value"])
        return f"becomes {later} at the next {'restart' if setting['needs_restart'] else 'reload'}"
    return f"overrides {setting_text(setting['file_value'])} in the file" if _is_overridden(setting) else None


def _within(key: str, settings: list[SettingJson]) -> list[SettingJson]:
    """Returns the setting with this key, or the entries of the table with this key."""
    prefix = f"{key}.".replace("-", "_")
    return [one for one in settings if f"{one['key']}.".replace("-", "_").startswith(prefix)]


@config.command()
@click.argument("key", required=False)
@json_option
def show(key: str | None, as_json: bool) -> None:
    """Show each setting, and where its value came from.

    The values are those of the running server, or else those that its next start would have. APPLIED BY
    says whether a change needs `dibs server reload` or `dibs server restart`. Passwords are hidden.

    \b
    Examples:
      dibs config show
      dibs config show kinds --json
    """
    found = _report(which_site(Home()))
    if key is not None:
        known = [one["key"] for one in found["settings"]]
        if not (chosen := _within(key, found["settings"])):
            hint = errors.nearest(key, known) or "dibs config show lists them"
            raise InvalidError(f"there is no setting {key[:100]!r}", hint)
        found["settings"] = chosen
    if as_json:
        output.as_json(found)
        return
    output.table(
        ("KEY", "VALUE", "FROM", "APPLIED BY", "NOTE"),
        (
            (
                one["key"],
                None if one["value"] is None else setting_text(one["value"]),
                one["source"],
                "restart" if one["needs_restart"] else "reload",
                _note(one),
            )
            for one in found["settings"]
        ),
    )
    whose = "the running server" if found["running"] else "the server's next start"
    output.note(f"These are the settings of {whose}. The file is {found['path']}")
    if found["error"]:
        output.note(f"warning: the file cannot be used as it is: {errors.from_json(found['error'])}")


@config.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))
def check(file: str | None) -> None:
    """Check config.toml, or another FILE, and change nothing.

    On the server's machine, the check includes the programs, addresses and stores that the settings name.
    The exit status is 2 if a server could not start with the file.

    \b
    Examples:
      dibs config check
      dibs config check new.toml
    """
    connection = which_site(home := Home())
    if file or not connection.remote:
        from dibs.cli.admin.start import next_start
        from dibs.config import load

        path = file or home.config
        next_start.warn(next_start.check_file(home, load.read_config(path), path))
    if file:
        output.note(f"{file} is valid")
        return
    found = _report(connection)
    if found["error"]:
        raise errors.from_json(found["error"])
    missing = not connection.remote and not os.path.exists(home.config)
    output.note(f"{found['path']} {'does not exist, so the defaults apply' if missing else 'is valid'}")
    _note_unapplied(found["settings"])


@config.command("set", context_settings={"ignore_unknown_options": True})
@_key_argument
@click.argument("value")
def set_key(key: str, value: str) -> None:
    """Set a key in config.toml, and apply it to a running server.

    The file keeps its comments, and does not change unless the whole result is valid. Name an entry of a
    table with dots. VALUE is plain text, or a list or table in TOML.

    \b
    Examples:
      dibs config set default_time 12h
      dibs config set site_resource.licence 4
      dibs config set kinds.seal '{ mem = "56GiB", priority = 2 }'
    """
    _change(key, value)


@config.command()
@_key_argument
def unset(key: str) -> None:
    """Remove a key from config.toml, so that its default applies.

    \b
    Example:
      dibs config unset default_time
    """
    _change(key, None)


def _change(key: str, value: str | None) -> None:
    connection = which_site(home := Home())
    if connection.remote:
        found = connection.call(requests.set_config(key, value))
    else:
        from dibs.cli.admin.start import next_start
        from dibs.config import edit

        losses: list[str] = []

        def check_result(table: dict[str, Any]) -> None:
            # A limit can be set even while, for example, the database of a stopped server is unreachable.
            losses[:] = next_start.check_file(home, table, only_key=path[0])

        edit.change(home, path := edit.parse_key(key), value, check_result)
        next_start.warn(losses)
        found = connection.call(requests.reload_server()) if can_answer(connection) else _report(connection)
    if not found["running"]:
        old = autostart.is_serving(home)
        output.note(f"Saved in {found['path']}, for {'dibs server restart' if old else 'the next start'}")
    elif not found["applied"]:
        output.note(f"Saved in {found['path']}")
    note_reload(found, [one for one in _within(key, found["settings"]) if one["source"] == "flag"])


def note_reload(found: ConfigJson, overridden: list[SettingJson] | None = None) -> None:
    """Reports what a reload has applied, and what it could not. `overridden` limits the notes on flags."""
    values = {one["key"]: one["value"] for one in found["settings"]}
    for key in found["applied"]:
        output.note(f"Applied: {key} is {setting_text(values.get(key))}")
    _note_unapplied(found["settings"], overridden)
    if others := found["other_servers"]:
        output.note(f"note: each server has its own config.toml, so do the same on {', '.join(others)}")


def _note_unapplied(settings: list[SettingJson], overridden: list[SettingJson] | None = None) -> None:
    for command, restart in (("reload", False), ("restart", True)):
        if waiting := [one["key"] for one in settings if one["pending"] and one["needs_restart"] == restart]:
            output.note(f"note: run dibs server {command} to apply {', '.join(waiting)}")
    for one in filter(_is_overridden, settings) if overridden is None else overridden:
        _note_flag(one)


def _note_flag(setting: SettingJson) -> None:
    key = setting["key"]
    flag = "--" + key.partition(".")[0].replace("_", "-")
    output.note(
        f"note: {key} stays {setting_text(setting['value'])}, because the server's flag {flag} overrides the "
        f"file; dibs server restart --without {flag[2:]} drops the flag"
    )
