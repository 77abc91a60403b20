"""Builds the disk of the virtual machine: a cached Debian system, and the checkout's dibs on top of it."""

import fcntl
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from tests.support.requirements import program

USER, UID = "ada", 1000
VENV = "/opt/dibs"

_CHECKOUT = Path(__file__).parents[2]
_PINS = _CHECKOUT / "requirements-dev.txt"
_RELEASE, _PYTHON = "bookworm", "3.11"
_PACKAGES = (
    "systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,udev,linux-image-cloud-amd64,"
    "python3,python3-venv,nats-server,cron,iproute2"
)
_AGENT_UNIT = """\
[Unit]
After=systemd-user-sessions.service

[Service]
ExecStart=/usr/bin/python3 /opt/guest.py
StandardError=journal+console

[Install]
WantedBy=multi-user.target
"""


def _run(*argv):
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def _inside(root, *argv):
    _run("env", "-i", "PATH=/usr/sbin:/usr/bin", program("chroot"), root, *argv)


def _mirror():
    """The one that apt uses here, as a list of arguments. Without one, debootstrap takes its default."""
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", f"Codename: {_RELEASE}")
    return _run(*query).split()[:1] if shutil.which("apt-get") else []


def _debian(cache):
    root = cache / f"{_RELEASE}-{sha256(_PACKAGES.encode()).hexdigest()[:8]}"
    if not root.exists():
        partial = cache / "partial"
        _run("rm", "-rf", "--one-file-system", partial)
        options = ("--variant=minbase", "--arch=amd64", f"--include={_PACKAGES}")
        # In a mount namespace of its own, a run that is interrupted leaves nothing mounted.
        _run("unshare", "--mount", program("debootstrap"), *options, _RELEASE, partial, *_mirror())
        _inside(partial, "apt-get", "clean")
        partial.rename(root)
    return root


def _install_dependencies(root, wheel):
    """They stay in the cache until the pins or the project's requirements change."""
    digest = sha256(_PINS.read_bytes() + (_CHECKOUT / "pyproject.toml").read_bytes()).hexdigest()
    if (stamp := root / f".{VENV}" / digest).exists():
        return
    pip = (sys.executable, "-m", "pip")
    with TemporaryDirectory(dir=root) as folder:
        # The first step builds what has no wheel, and the second finds wheels for the machine's own Python.
        _run(*pip, "wheel", "-c", _PINS, "--wheel-dir", folder, wheel)
        target = ("--python-version", _PYTHON, "--only-binary", ":all:", "--find-links", folder)
        _run(*pip, "download", "-c", _PINS, *target, "--dest", folder, wheel)
        _inside(root, "python3", "-m", "venv", "--clear", VENV)
        _inside(root, f"{VENV}/bin/pip", "install", "--no-index", "-f", f"/{Path(folder).name}", "dibs")
    _inside(root, f"{VENV}/bin/pip", "uninstall", "--yes", "dibs")
    stamp.touch()


def build(folder):
    """Leaves `disk`, `kernel` and `initrd` in the folder."""
    _run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, _CHECKOUT)
    (wheel,) = folder.glob("*.whl")
    cache, root = platformdirs.user_cache_path("dibs-test-vm", ensure_exists=True), folder / "root"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _install_dependencies(cached := _debian(cache), wheel)
        _run("cp", "-a", cached, root)
    shutil.copy(wheel, root / "opt")
    _inside(root, f"{VENV}/bin/pip", "install", "--no-index", f"/opt/{wheel.name}")
    _inside(root, "useradd", "--create-home", "--uid", str(UID), USER)
    (root / "var/lib/systemd/linger").mkdir(exist_ok=True)
    (root / "var/lib/systemd/linger" / USER).touch()
    shutil.copy(Path(__file__).with_name("guest.py"), root / "opt")
    (root / "etc/systemd/system/guest.service").write_text(_AGENT_UNIT)
    _inside(root, "systemctl", "enable", "guest.service")
    # Debian's own NATS server is not wanted, and the timers would only take time from the tests.
    unwanted = ("nats-server.service", "timers.target", "e2scrub_reap.service", "getty.target")
    _inside(root, "systemctl", "mask", *unwanted)
    (root / "etc/hostname").write_text("atlas\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost atlas\n")
    (root / "etc/resolv.conf").write_text("")
    for name, pattern in (("kernel", "vmlinuz-*"), ("initrd", "initrd.img-*")):
        (found,) = (root / "boot").glob(pattern)
        shutil.copy(found, folder / name)
    _run(program("mkfs.ext4"), "-q", "-d", root, folder / "disk", "3G")
    shutil.rmtree(root)
