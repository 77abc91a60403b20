"""Runs as root inside the virtual machine, and takes commands from the second serial line, one at a time.

It reads and writes JSON lines. It sends each line of a command's output at once, and then its status.
It opens no login session, so only lingering can start the user's systemd.
"""

import json
import os
import pwd
import subprocess
import tempfile
import tty


def main():
    tty.setraw(fd := os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY))
    with open(fd, "rb") as orders, open(os.dup(fd), "w", buffering=1) as answers:
        print(json.dumps({"booted": True}), file=answers)
        for order in orders:
            for answer in obey(**json.loads(order)):
                print(json.dumps(answer), file=answers)


def obey(script, user, env):
    account = pwd.getpwnam(user)
    basics = {"HOME": account.pw_dir, "XDG_RUNTIME_DIR": f"/run/user/{account.pw_uid}", "LANG": "C.UTF-8"}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            ["/bin/sh", "-ec", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=basics | env,
            cwd=account.pw_dir,
            user=account.pw_uid,
            group=account.pw_gid,
        ) as process,
    ):
        for line in process.stdout:
            yield {"line": os.fsdecode(line)}
        status = process.wait()
        errors.seek(0)
        yield {"status": status, "stderr": os.fsdecode(errors.read())}


if __name__ == "__main__":
    main()
