"""A service to run inside a job, and the real OpenSSH client with the configuration that dibs prints."""

import socket
import subprocess
from pathlib import Path

from tests.support.live_site import until
from tests.support.requirements import program

# It answers only once its input has ended, so it works only if a connection can be closed in one direction.
SHOUTER = """
import socket, os
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0] as connection:
        connection.sendall(connection.makefile("rb").read().upper())
"""


def running(job):
    until(lambda: job.refresh().state == "running")
    return job


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def exchange(connection, data):
    with connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def ask(port, data):
    return exchange(socket.create_connection(("127.0.0.1", port), 60), data)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class OpenSsh:
    def __init__(self, site):
        self.config = Path("ssh_config").absolute()
        self.config.write_text(site.dibs("ssh-config").stdout)

    def command(self, name, *arguments):
        return [program(name), "-F", str(self.config), *map(str, arguments)]

    def run(self, name, *arguments, status=0, input=b""):
        done = subprocess.run(self.command(name, *arguments), input=input, capture_output=True, timeout=120)
        assert done.returncode == status and b"Traceback" not in done.stderr, done.stderr
        return done
