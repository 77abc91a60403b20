from datetime import datetime

import pytest

from dibs.cli.render import overview
from tests.support.live_site import kill, until
from tests.support.terminal import Terminal


def busy(site):
    site.sh("sleep 60", name="[b]é漢", gpu=1, time="2h")
    site.sh("true", name="wide", gpu=2, time="1h")


def test_a_day_in_another_year_names_the_year():
    days = [datetime(year, 6, 15, 12).timestamp() for year in (2027, 2028)]
    assert [overview._when(day, "2027-03-01T12:00:00Z") for day in days] == ["15 Jun", "2028-06-15"]


def test_in_a_pipe_it_prints_once(shared):
    busy(shared)
    view = shared.json("top")
    assert (view["free"]["gpu"], view["running"], [head["name"] for head in view["heads"]]) == (
        1,
        1,
        ["wide"],
    )
    assert {"running", "queued"} <= {bar["state"] for bar in view["timeline"]["workers"][0]["bars"]}
    text = shared.dibs("top").stdout
    assert "1 of 2 GPUs free" in text and "[b]é漢" in text and "until" in text and "\x1b" not in text
    plain = shared.dibs("top", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "[b]???" in plain and "###-" in plain and "|now" in plain
    assert "No workers" in shared.dibs("top", "--search", "no-such").stdout
    assert "--span" in shared.dibs("top", "--span", "1s", status=2).stderr


@pytest.mark.soak
def test_on_a_terminal_it_is_live_resizes_scrolls_outlasts_the_server_and_quits(cold, request):
    site = cold.start("--cpu", "2", "--gpu-ids", ",".join(map(str, range(12))))
    terminal = Terminal(site)
    request.addfinalizer(terminal.close)
    terminal.type("COLUMNS=120 LINES=40 dibs top; echo status$?")
    terminal.expect("12 of 12 GPUs free")
    site.sh("sleep 60", name="[red]x[/]", gpu=1, time="2h")
    terminal.expect("[red]x[/]")
    terminal.tmux("resize-window", "-x", "60", "-y", "10")
    # Until it is drawn again, tmux shows the bottom of the old screen.
    small = until(lambda: "GPU 0 " in (screen := terminal.screen()) and "q quit" in screen and screen)
    assert small.splitlines()[-1].startswith("q quit") and "NOW" not in small and "GPU 11" not in small
    terminal.tmux("send-keys", *["Down"] * 8)
    terminal.expect("GPU 11")
    kill(site.server_pid)
    terminal.expect("Out of date")
    site.start()
    terminal.expect("q quit")
    terminal.tmux("send-keys", "q")
    terminal.expect("status0")
    terminal.type("echo typed$?")
    terminal.expect("$ echo typed")
    assert "GPU" not in terminal.screen()
