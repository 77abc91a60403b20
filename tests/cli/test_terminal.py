import subprocess
from pathlib import Path

from tests.support.live_site import alive, gate, pid_in, until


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


def test_a_shell_whose_client_dies_is_freed(site):
    client = site.spawn("shell", "sh", "-c", "echo $$ > pid; exec sleep 300", stdin=subprocess.PIPE)
    pid = pid_in("pid")
    client.kill()
    until(lambda: not alive(pid) and site.client.workers()[0]["free"]["cpu"] == 2)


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
