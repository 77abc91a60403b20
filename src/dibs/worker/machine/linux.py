"""The system calls and /proc files that dibs needs and that only Linux has."""

import ctypes
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from dibs.model.text.escaping import printable

_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_CPUCLOCK_SCHED = 2
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_NS_GET_USERNS = 0xB701


def become_subreaper() -> None:
    """Makes orphaned descendants the children of this process, whatever session they have moved to."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def be_first_to_be_killed() -> None:
    """Has the kernel choose this process and its later children first when memory runs out."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def open_namespaces(pid: int, kind: str) -> list[int]:
    """Opens a process's namespace of one kind, after the user namespace that owns it.

    The list is without either if this process is in it already.
    """
    inner = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
    opened = {"user": fcntl.ioctl(inner, _NS_GET_USERNS), kind: inner}
    for name, fd in list(opened.items()):
        if os.path.samestat(os.fstat(fd), os.stat(f"/proc/self/ns/{name}")):
            os.close(opened.pop(name))
    return list(opened.values())


def join_network(pid: int) -> None:
    """Moves this process, which must have one thread, into the network namespace of another."""
    if os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
        return
    namespaces = open_namespaces(pid, "net")
    for fd in namespaces[-1:] if os.getuid() == 0 else namespaces:
        if ctypes.CDLL(None, use_errno=True).setns(fd, 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def memory_file(name: str, content: bytes) -> int:
    """Makes a file in memory and returns its descriptor. conda's Python lacks `os.memfd_create`."""
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(fd, 0, os.SEEK_SET)
    return int(fd)


def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").strip()


def _read(path: str) -> str:
    """Returns a file's text, or an empty string if the file or its process has gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def descendants(pid: int) -> list[int]:
    """Lists the descendants of a process, with parents before their children."""
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        # Without that file the kernel leaves only the slow way: reading every process.
        import psutil

        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        return []
    found = [pid]
    for parent in found:
        for thread in threads(parent):
            found += map(int, _read(f"/proc/{parent}/task/{thread}/children").split())
    return found[1:]


def _status_number(pid: int, name: str) -> int | None:
    rest = _read(f"/proc/{pid}/status").partition(f"\n{name}:")[2]
    return int(rest.split(None, 1)[0]) if rest else None


def parent(pid: int) -> int:
    """Returns the id of a process's parent, or 0 if it has none, has gone or is hidden from this account."""
    return _status_number(pid, "PPid") or 0


def real_uid(pid: int) -> int | None:
    return _status_number(pid, "Uid")


def cpu_clock_ns(pid: int) -> int | None:
    """Returns a process's own CPU time, or None if it has gone. This is far cheaper than reading /proc."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)  # As clock_getcpuclockid(3) makes the id.
    except OSError:
        return None


def cpu_ms(pid: int) -> int:
    """Returns the CPU time of a process and of the children that it has reaped, or 0 if it has gone."""
    ticks = _read(f"/proc/{pid}/stat").rpartition(")")[2].split(None, 15)[11:15]
    return sum(map(int, ticks)) * 1000 // _TICKS_PER_S


def command_name(pid: int) -> str:
    return _read(f"/proc/{pid}/comm").strip()


def described(pid: int) -> str:
    """Names a process in a message, as in `4711 (python)`."""
    return f"{pid} ({printable(command_name(pid))})"


def handles(pid: int, number: int) -> bool:
    """Whether a process has a handler for the signal with this number."""
    return _in_mask(pid, "SigCgt", number)


def is_pending(pid: int, number: int) -> bool:
    """Whether a process has been sent the signal with this number, and has yet to act on it."""
    return _in_mask(pid, "ShdPnd", number)


def _in_mask(pid: int, mask: str, number: int) -> bool:
    _, found, rest = _read(f"/proc/{pid}/status").partition(f"\n{mask}:")
    return bool(found and int(rest.split()[0], 16) >> number - 1 & 1)


def threads(pid: int) -> list[int]:
    with suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def thread_states(pid: int) -> set[str]:
    """Returns the letters that `ps` shows for a process's threads, such as T if they are stopped."""
    stats = (_read(f"/proc/{pid}/task/{thread}/stat") for thread in threads(pid))
    return {stat.rpartition(")")[2][1] for stat in stats if stat}


def topmost_handlers(pid: int, number: int) -> list[int]:
    """Lists the topmost processes that handle a signal. A wrapping shell or a helper would die of it."""
    found, passed = [], set[int]()
    for one in (pid, *descendants(pid)):
        if one not in passed and handles(one, number):
            found.append(one)
            passed.update(descendants(one))
    return found


def has_variable(pid: int, name: str) -> bool:
    """Whether a process had the variable when it began its program."""
    return f"\0{name}=" in "\0" + _read(f"/proc/{pid}/environ")


def _sizes(path: str, *names: str) -> list[int]:
    """Returns the sizes in bytes from lines such as `Pss: 12 kB`, for the names that the file has."""
    text = _read(path)
    return [int(rest.split(None, 1)[0]) * 1024 for name in names if (rest := text.partition(f"\n{name}:")[2])]


def available_bytes() -> int:
    """Returns how much more of the machine's memory could be used without swapping."""
    return sum(_sizes("/proc/meminfo", "MemAvailable"))


def resident_bytes(pid: int) -> tuple[int, int]:
    """Returns a process's own and shared memory, and separately the page cache of the files that it maps."""
    anonymous, shared, cache = _sizes(f"/proc/{pid}/status", "RssAnon", "RssShmem", "RssFile") or (0, 0, 0)
    return anonymous + shared, cache


def proportional_bytes(pid: int) -> int:
    """Returns a process's memory without page cache, with each shared page divided among its sharers."""
    sizes = _sizes(f"/proc/{pid}/smaps_rollup", "Pss", "Pss_Anon", "Pss_Shmem")
    # Kernels before 5.3 give only the first, which counts page cache.
    return sum(sizes[1:]) if sizes[1:] else min([*sizes, resident_bytes(pid)[0]])


def cgroup_limits(proc: str = "/proc/self") -> tuple[float | None, int | None]:
    """Returns the tightest CPU and memory limits of this process's cgroups and their parents, in v1 or v2."""
    cpus: list[float] = []
    mems: list[int] = []
    for folder in _cgroup_folders(proc):
        quota = _read(f"{folder}/cpu.max") or " ".join(
            _read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        if len(words := quota.split()) == 2 and words[0].isdigit():
            cpus.append(int(words[0]) / int(words[1]))
        for name in ("memory.max", "memory.limit_in_bytes"):
            if (limit := _read(f"{folder}/{name}").strip()).isdigit():
                mems.append(int(limit))
    return min(cpus, default=None), min(mems, default=None)


def _cgroup_folders(proc: str) -> Iterator[str]:
    paths = {}
    for line in _read(f"{proc}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    for line in _read(f"{proc}/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        root, point = mount.split()[3:5]
        for controller in {"cgroup2": [""], "cgroup": options.split(",")}.get(kind, []):
            if controller in ("", "cpu", "memory") and controller in paths:
                inside = os.path.relpath(paths[controller], root).split("/")
                for depth in range(1 if ".." in inside else len(inside) + 1):
                    yield os.path.join(point, *inside[:depth])
