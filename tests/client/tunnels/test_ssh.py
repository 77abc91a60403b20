"""The real ssh, scp, sftp and rsync, with the configuration that `dibs ssh-config` prints."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.live_site import alive, pid_in, until
from tests.support.requirements import program
from tests.support.terminal import Terminal
from tests.support.tunnels import SHOUTER, OpenSsh, ask, exchange, free_port, is_listening, running


def ask_through_socks(proxy, port, data):
    connection = socket.create_connection(("127.0.0.1", proxy), 60)
    connection.sendall(b"\x04\x01" + port.to_bytes(2) + socket.inet_aton("127.0.0.1") + b"\0")
    assert connection.recv(8, socket.MSG_WAITALL)[1] == 0x5A
    return exchange(connection, data)


def test_one_connection_carries_commands_files_and_ports_as_an_editor_uses_it(shared):
    Path("there").mkdir()
    job = shared.client.submit([sys.executable, "-c", SHOUTER], cwd="there", env={"A": "b"})
    port, host, ssh = int(until(job.logs)), f"{job.id}.dibs", OpenSsh(shared)
    with ssh.config.open("a") as config:
        config.write("    ControlPath control\n")
    local, socks = free_port(), free_port()
    forwards = ("-L", f"127.0.0.1:{local}:localhost:{port}", "-D", f"127.0.0.1:{socks}")
    with subprocess.Popen(ssh.command("ssh", "-MN", *forwards, host), stderr=subprocess.PIPE) as master:
        try:
            until(lambda: is_listening(socks) and Path("control").exists())
            data = os.urandom(3 * 2**20)
            done = ssh.run("ssh", host, "echo $A >&2; cat; exit 3", input=data, status=3)
            assert (done.stdout, done.stderr) == (data, b"b\n")
            ssh.run("ssh", "-T", host, input=b"sleep 100 & echo $! > pid\n")
            assert ask(local, data) == ask_through_socks(socks, port, data) == data.upper()

            Path("a file").write_bytes(data)
            ssh.run("scp", "a file", f"{host}:new")
            ssh.run("scp", "-O", f"{host}:new", "old")
            rsync = (program("rsync"), "-e", shlex.join(ssh.command("ssh")))
            subprocess.run([*rsync, "old", f"{host}:synced"], check=True)
            ssh.run(
                "sftp", "-b", "-", host, input=b"mkdir d\nrename synced d/x\nln -s d/x link\nget link back\n"
            )
            assert Path("back").read_bytes() == data and os.readlink("there/link") == "d/x"

            assert alive(background := pid_in("there/pid"))
            job.cancel().wait()
            assert master.wait(60) == 255 and b"it has ended" in master.stderr.read()
            assert not alive(background)
        finally:
            master.kill()


@pytest.mark.soak
def test_ssh_asks_nothing_at_a_terminal_and_lands_in_a_lease_or_a_task(shared):
    ssh = OpenSsh(shared)
    array = shared.client.submit("sleep 100", array="1-2")
    running(shared.client.job(f"{array.id}.2"))
    done = ssh.run("ssh", f"{array.id}.2.dibs", "printenv DIBS_TASK_INDEX")
    assert (done.stdout, done.stderr) == (b"2\n", b"")
    assert b"there is no job 99999" in ssh.run("ssh", "99999.dibs", status=255).stderr
    refused = ssh.run("ssh", "-W", f"localhost:{free_port()}", f"{array.id}.1.dibs", status=255)
    assert b"forwarding failed" in refused.stderr
    with shared.client.lease(gpu=1) as lease, closing(Terminal(shared)) as terminal:
        terminal.type(f"{shlex.join(ssh.command('ssh', f'{lease.id}.dibs'))}; echo status $?")
        terminal.type("echo gpu $CUDA_VISIBLE_DEVICES of $(basename $PWD) on $(stty size)")
        terminal.expect(f"gpu 0 of {lease.id} on 40 120")
        terminal.tmux("resize-window", "-x", "90", "-y", "30")
        terminal.type("until [ \"$(stty size)\" = '30 90' ]; do sleep 0.02; done; exit 6")
        terminal.expect("status 6")
        until(lambda: not shared.json("lease", "show", lease.id)["jobs"])
