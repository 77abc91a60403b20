import shutil
import subprocess
from importlib.resources import files

import pytest

from dibs.model.errors import InvalidError
from dibs.model.text.parse_time import parse_moment
from dibs.model.text.timestamps import zone_named
from dibs.system import local_zone

SETTINGS = ["JST-9", "CET-1CEST,M3.5.0,M10.5.0/3", "UTC+2", "<+0330>-3:30", ":UTC", "UTC0", "", "/copy", None]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_typed_time_is_in_the_zone_that_the_c_library_shows(setting, monkeypatch, tmp_path):
    if setting == "/copy":
        setting = str(shutil.copy(files("tzdata") / "zoneinfo/Australia/Sydney", tmp_path))
    monkeypatch.delenv("TZ", raising=False) if setting is None else monkeypatch.setenv("TZ", setting)
    zone = zone_named(local_zone.name())
    for typed in ("2030-01-15 09:00", "2030-07-15 09:00"):
        seconds = int(subprocess.check_output(["date", "-d", typed, "+%s"]))
        assert parse_moment(typed, 0, zone) == seconds * 1000


@pytest.mark.parametrize("setting", ["Mars/Base", "europe/berlin", "CET-1CEST", "/etc/passwd", "/dev/null"])
def test_a_setting_that_is_no_zone_is_refused(setting, monkeypatch):
    monkeypatch.setenv("TZ", setting)
    with pytest.raises(InvalidError, match="which is no time zone"):
        local_zone.name()
