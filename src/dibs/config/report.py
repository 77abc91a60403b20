"""Builds the report on a server's settings, which `dibs config` prints and the API returns."""

from msgspec import Struct, field

from dibs.config import keys, load
from dibs.config.keys import SettingView
from dibs.config.load import LastStart
from dibs.model.errors import InvalidError, to_json
from dibs.system.home import Home


class ConfigView(Struct):
    """A server's settings, each with its source and with any change that waits in `config.toml`."""

    path: str
    running: bool
    """Whether the values are those of a running server. Otherwise they are those of the next start."""
    settings: list[SettingView]
    error: dict[str, str] | None
    """The reason that `config.toml` cannot be used as it is at present, if there is one."""
    applied: list[str] = field(default_factory=list)
    """The keys whose values this request changed in the running server."""
    other_servers: list[str] = field(default_factory=list)
    """The site's other servers. Each of them has a `config.toml` of its own."""


def report(home: Home, running: LastStart | None) -> ConfigView:
    """Describes the settings of the server that runs with `running`, or else those of the next start."""
    start, error = running or load.last_start(home) or LastStart(), None
    try:
        load.from_config(config := load.read_config(home.config), start.flags, home.config)
    except InvalidError as caught:
        if running is None:
            raise
        config, error = start.config or {}, {key: text for key, text in to_json(caught).items() if text}
    in_use = config if running is None else running.config or {}
    return ConfigView(home.config, running is not None, keys.describe(start.flags, in_use, config), error)
