import subprocess
import time
from pathlib import Path

import pytest

from tests.support.live_site import DIBS, alive, gate, kill, pid_in, until


def test_wait_draws_progress_and_ls_a_coloured_table_with_names_as_text(site, terminal):
    site.sh(f"[ {{}} != 4 ] || {gate('go')}", array="1-4", name="[red]x[/]")
    terminal.type("dibs wait 1; dibs ls --all")
    terminal.expect("3/4")
    assert "1 [red]x[/]" in terminal.screen() and "━" in terminal.screen()
    Path("go").touch()
    terminal.expect("NEEDS")
    terminal.expect("cpu=1")
    assert "\x1b[32msucceeded" in terminal.screen(colours=True) and terminal.screen().count("[red]x[/]") == 2


def test_bash_completes_commands_options_and_ids(site, terminal):
    site.sh("true", hold=True)
    terminal.type('eval "$(dibs completion bash)"; echo ready$?')
    terminal.expect("ready0")
    terminal.type("dibs upd", "Tab")
    terminal.expect("dibs update")
    terminal.type("--prio", "Tab")
    terminal.expect("dibs update --priority")
    terminal.type("5 ", "Tab")
    terminal.expect("dibs update --priority 5 1")


def test_a_shell_is_a_real_terminal_in_a_lease(site, terminal):
    terminal.type("SHELL=/bin/sh dibs shell --cpu 2; echo status $?")
    terminal.expect("lease 1 has cpu=2")
    terminal.type("echo cpus $DIBS_CPU $(stty size)")
    terminal.expect("cpus 2 40 120")
    terminal.tmux("resize-window", "-x", "100", "-y", "30")
    terminal.type("until [ \"$(stty size)\" = '30 100' ]; do sleep 0.05; done; echo resized$?")
    terminal.expect("resized0")
    terminal.type("sh -c 'echo $$ > pid; exec sleep 300'")
    pid = pid_in("pid")
    terminal.type("", "C-c")
    until(lambda: not alive(pid))
    terminal.type("exit 7")
    terminal.expect("status 7")
    assert site.json("lease", "show", "1")["state"] == "released"


@pytest.mark.soak
def test_a_shell_whose_client_dies_is_freed(site):
    client = site.spawn("shell", "sh", "-c", "echo $$ > pid; exec sleep 300", stdin=subprocess.PIPE)
    pid = pid_in("pid")
    client.kill()
    until(lambda: not alive(pid) and site.client.workers()[0]["free"]["cpu"] == 2)


@pytest.mark.soak
def test_a_kept_shell_outlives_its_terminal_and_the_server(site, terminal):
    terminal.tmux("new-window", f"SHELL=/bin/sh {DIBS} shell --keep")
    terminal.expect("dibs attach 2 returns")
    terminal.type("word=kept; echo $$ > pid; echo before$?")
    terminal.expect("before0")
    terminal.tmux("kill-window")
    kill(site.server_pid)
    site.dibs("server", "start")
    time.sleep(12)  # A shell that is not kept would have been hung up by now.
    site.dibs("attach", 2, input="")
    terminal.type("dibs attach 2; echo status $?")
    terminal.expect("before0")
    terminal.type("echo still $word; exit 3")
    terminal.expect("still kept")
    terminal.expect("status 3")
    assert not alive(pid_in("pid")) and site.json("lease", "show", 1)["state"] == "released"
    assert "has ended" in site.dibs("attach", 2, status=125).stderr
    assert "no terminal" in site.dibs("attach", site.sh("true").id, status=125).stderr


@pytest.mark.soak
def test_run_on_a_terminal_passes_every_key_and_can_be_detached_from(site, terminal):
    script = (
        "trap 'echo interrupted$((1 + 1))' INT; echo ready$?; while :; do read word; echo got $word; done"
    )
    Path("job.sh").write_text(script)
    terminal.type("dibs run --tty --prepare 'sleep 1' -- sh job.sh; echo status $?")
    terminal.type("early")
    terminal.expect("got early")
    terminal.tmux("send-keys", "C-c")
    terminal.expect("interrupted2")
    terminal.type("a", "C-]")
    terminal.type("b")
    until(lambda: "got a\x1db" in site.client.job(1).logs())
    terminal.tmux("send-keys", "C-]", "d")
    terminal.expect("status 0")
    job = site.client.job(1)
    assert (job.state, job.info["keepalive_s"]) == ("running", None)
    terminal.type("dibs shell --time 1s; echo limited $?")
    terminal.expect("failed: timeout")
    assert "--time" in site.dibs("shell", "--time", "5", status=125).stderr
    assert "leave out --tty" in site.dibs("run", "--tty", "--stdin", "-", "cat", input="", status=125).stderr


def test_a_shell_opens_inside_a_booking_and_reads_a_pipe(site):
    booking = site.dibs("book", "add", "--cpu", "2", "--for", "1h").stdout.strip()
    done = site.dibs("shell", "--booking", booking, "sh", input="echo got$DIBS_CPU\nexit 3\n", status=3)
    assert "got2" in done.stdout


def test_bookings_are_drawn_as_a_timeline(site, terminal):
    for name, at in (("early", "+1h"), ("beside", "+2h"), ("late", "+8h")):
        site.dibs("book", "add", "--name", name, "--at", at, "--for", "2h")
    terminal.type("dibs book ls")
    terminal.expect("GRANTED")
    _, _, first, second, *_ = terminal.screen().splitlines()
    assert first.index("1 early") < second.index("2 beside") < first.index("3 late")
