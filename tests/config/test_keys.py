"""Which settings need a restart, and what `dibs config show` reveals."""

import re
from pathlib import Path

import pytest

import dibs
from dibs.config import keys, load
from dibs.config.settings import DEFAULTS, WORKER_KEYS

SOURCE = Path(dibs.__file__).parent
STARTING = ("bootstrap", "lifecycle", "leader", "nats_server", "preflight")
# The attributes of Settings that are not named after their keys.
KEYS_OF = {"worker": WORKER_KEYS}


def test_every_setting_that_a_starting_server_reads_needs_a_restart():
    code = "".join((SOURCE / f"server/process/{name}.py").read_text() for name in STARTING)
    read = set(re.findall(r"(?<!config\.)\bsettings\.((?:policy\.)?\w+)", code))
    assert {"listen", "worker"} <= read
    assert {key for name in read for key in KEYS_OF.get(name, [name])} <= keys.NEEDS_RESTART <= set(DEFAULTS)


def test_the_reference_names_the_keys_that_need_a_restart():
    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    listed = re.findall(r"`(\w+)`", page.partition("### Keys that need a restart")[2].split("\n\n")[1])
    assert {*listed, *WORKER_KEYS} == keys.NEEDS_RESTART


def test_a_reload_takes_all_but_the_keys_that_need_a_restart():
    running, edited = {"cpu": 2, "policy": "fifo", "name": "a"}, {"cpu": 4, "mem": "1GiB", "earmarks": 3}
    assert keys.reloaded(running, edited) == {"cpu": 2, "name": "a", "earmarks": 3}


def test_each_value_has_its_source():
    flags, running = {"cpu": "4", "label": {"a": "x"}}, {"cpu": 2, "label": {"b": "y"}, "policy": "fifo"}
    found = {one.key: one for one in keys.describe(flags, running, running | {"cpu": 3, "placement": "pack"})}
    shown = {key: (one.value, one.source, one.pending) for key, one in found.items()}
    assert shown["cpu"] == ("4", "flag", False) and found["cpu"].file_value == 3
    assert (shown["label.a"], shown["label.b"]) == (("x", "flag", False), ("y", "file", False))
    assert (shown["earmarks"], shown["placement"]) == ((1, "default", False), ("auto", "default", True))
    assert {key.partition(".")[0] for key in found} == set(DEFAULTS)


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("store", "postgresql://ada:sesame@db/dibs", "postgresql://ada:***@db/dibs"),
        ("store", "postgresql://ada:se@sa/me@db:5432/dibs", "postgresql://ada:***@db:5432/dibs"),
        ("store", "postgresql://db/dibs?password=sesame&a=b", "postgresql://db/dibs?password=***&a=b"),
        ("store", "postgresql://db:5432/dibs?password=ses@ame", "postgresql://db:5432/dibs?password=***"),
        ("store", "postgresql://ada@db:5432/dibs", "postgresql://ada@db:5432/dibs"),
        ("smtp_password", "sesame", "***"),
        ("site_resource.tokens", 4, 4),
    ],
)
def test_passwords_are_hidden(key, value, shown):
    assert keys.without_secrets(key, value) == shown


FLEET = {"listen": "127.0.0.1:7420", "fleet": True}


@pytest.mark.parametrize(
    ("old", "new", "losses"),
    [
        (FLEET, {}, ["takes the fleet offline", "shuts out everyone"]),
        (FLEET, FLEET | {"listen": "127.0.0.1:7500"}, ["moves the server"]),
        (FLEET, FLEET | {"listen": "0.0.0.0:7420"}, []),
        ({}, FLEET, []),
        ({"local_users": True}, {}, ["shuts out this machine's"]),
        ({}, {"store": "postgresql:///dibs"}, ["uses another database"]),
        ({"store": "postgresql://a:old@db/x"}, {"store": "postgresql://a:new@db/x"}, []),
        ({"file_store": "/a"}, {}, ["uses another file store"]),
    ],
)
def test_what_a_start_loses(old, new, losses):
    found = load.site_losses(load.from_config(old, {}), load.from_config(new, {}))
    assert len(found) == len(losses) and all(map(str.startswith, found, losses))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"partitions": {"a,b": "rack"}}, "partitions: 'a,b' cannot be used"),
        ({"gpu_types": {"big": ["gpu_mem>=lots"]}}, "gpu_types.big: "),
        ({"partitions": {"gpu": []}, "default_partition": "cpu"}, "there is no partition 'cpu'"),
    ],
)
def test_a_bad_partition_or_type_of_gpu_is_refused(config, words):
    with pytest.raises(dibs.InvalidError, match=words):
        load.from_config(config, {})
