"""A real terminal, in a tmux server of the test's own."""

import os
import subprocess

from tests.support.live_site import DIBS, until
from tests.support.requirements import program


class Terminal:
    def __init__(self, site):
        self._tmux = [program("tmux"), "-u", "-f", "/dev/null", "-S", "tmux.sock"]
        path = f"{os.path.dirname(DIBS)}:{os.environ['PATH']}"
        shell = ("env", f"PATH={path}", "PS1=$ ", "HISTFILE=", "bash", "--norc", "--noprofile")
        self.tmux("new-session", "-d", "-x", "120", "-y", "40", *shell, env=os.environ | site.env)
        self.expect("$")

    def tmux(self, *arguments, **options):
        return subprocess.check_output([*self._tmux, *arguments], text=True, **options)

    def type(self, text, key="Enter"):
        self.tmux("send-keys", "-l", "--", text)
        self.tmux("send-keys", key)

    def screen(self, colours=False):
        return self.tmux("capture-pane", "-p", *["-e"] * colours)

    def expect(self, text):
        try:
            until(lambda: text in self.screen())
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.screen()}") from None

    def close(self):
        self.tmux("kill-server")
