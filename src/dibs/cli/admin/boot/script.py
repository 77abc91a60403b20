"""Writes the script that starts a service, with the variables saved from the shell that ran `install`.

Only the script's owner can read it, and `export` is built into the shell, so no value appears on a command
line or is known to systemd. A shell also accepts any bytes, while systemd's `EnvironmentFile=` accepts
only UTF-8.
"""

import os
import re
import shlex
from fnmatch import fnmatchcase

from dibs.cli.admin.boot.service import Service, unlink
from dibs.system import daemon
from dibs.system.home import read_saved, save

KEPT = (
    # Programs, libraries and folders
    *("PATH", "LD_LIBRARY_PATH", "PYTHON*", "HOME", "TMPDIR", "XDG_*_HOME", "XDG_*_DIRS"),
    # Time and language
    *("TZ", "TZDIR", "LANG", "LANGUAGE", "LC_*", "LOCPATH"),
    # Proxies and certificates
    *("*_PROXY", "*_proxy", "SSL_CERT_*", "*_CA_BUNDLE", "OPENSSL_*"),
    # PostgreSQL, S3 and traces
    *("PG*", "KRB5_*", "AWS_*", "OTEL_*"),
    # Slurm, but nothing that describes an allocation which the shell is in
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"),
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS"),
    # GPUs
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_*"),
    # Container engines
    *("CONTAINER_*", "CONTAINERS_*", "PODMAN_*", "DOCKER_*", "APPTAINER_*", "REGISTRY_AUTH_FILE"),
    *("STORAGE_DRIVER", "STORAGE_OPTS"),
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HEADING = "# Written by dibs, which replaces it at each install. It keeps:"


def variables() -> dict[str, str]:
    """Returns the variables to save. Empty values count: an empty CUDA_VISIBLE_DEVICES hides every GPU."""
    return {
        name: value
        for name, value in sorted(({"PATH": os.defpath} | daemon.clean_environment()).items())
        if _NAME.fullmatch(name) and any(fnmatchcase(name, pattern) for pattern in KEPT)
    }


def write(service: Service, kept: dict[str, str]) -> None:
    command = shlex.join(daemon.argv(service.module, service.home, daemon.FOREGROUND))
    lines = [
        " ".join([_HEADING, *kept]),
        "umask 077",
        "cd /",
        f"exec >> {shlex.quote(service.log)} 2>&1",
        *(f"export {name}={shlex.quote(value)}" for name, value in kept.items()),
        f"exec {command}",
    ]
    save(service.script, os.fsencode("".join(f"{line}\n" for line in lines)))


def kept_names(service: Service) -> list[str]:
    """Returns the names of the variables that the installed script sets."""
    first = os.fsdecode(read_saved(service.script) or b"").partition("\n")[0]
    return first.removeprefix(_HEADING).split() if first.startswith(_HEADING) else []


def remove(service: Service) -> bool:
    return unlink(service.script)
