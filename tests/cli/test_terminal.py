from pathlib import Path

from tests.support.live_site import gate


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
