"""Watches the processes of one attempt, and enforces its limits, until every one of them has gone."""

import os
import resource
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

from dibs.model.jobs import batch_runtime
from dibs.model.protocol.worker_messages import Result, Start
from dibs.model.records import Outcome
from dibs.model.resources import MEM, PEAK
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import format_duration, format_size
from dibs.system import clock
from dibs.worker.containers import engines
from dibs.worker.machine import linux
from dibs.worker.machine.descendants import Descendants

_FIRST_SAMPLE_MS = 50
_SAMPLE_MS = 200
_UNLIMITED_SAMPLE_MS = 4000
"""This is longer than the time between two calls of `measure`, so those samples are the only ones."""
_SAMPLE_COST_FACTOR = 50
"""The pause after a sample is at least this many times its CPU time, so huge trees cost 2% of a core."""
_PSS_COST_FACTOR = 2000
"""The same for a reading of PSS that is only for `measure`. Its cost grows with the processes' memory."""
_STRAGGLER_MS = 500
"""Processes that outlive the command get this long to finish, so that a `tee` can write its last lines."""
_KILL_AGAIN_MS = 20
EVICT_GUEST = signal.SIGUSR1
"""Tells a tunnel process to kill its command, since the job is over its memory limit."""
_ENGINE_BYTES = 96 * 2**20
"""Extra memory allowed for a container engine's own processes. The engine limits the container itself."""


def mem_limit_bytes(start: Start) -> int | None:
    grant = dict(start.grant)
    limit = grant.get(PEAK) or grant.get(MEM)
    return limit + _ENGINE_BYTES if limit and start.files and start.files.image else limit


class ProcessTree:
    """The processes of one attempt. It measures their memory, and signals them when they must stop."""

    # A short attempt changes few of these, so they are not set for each.
    _on_guests_left: Callable[[], None] | None = None
    _paused_at: int | None = None
    _paused_ms = 0
    _finished = False
    _status: int | None = None
    _cause: tuple[Reason, str | None] | None = None
    _warned_for: int | None = None
    _term_at = _kill_at = NEVER
    _cpu_s = 0.0
    peak_bytes = _largest_bytes = _cache_bytes = _rss_bytes = _extra_bytes = _most_extra_bytes = 0
    _sampled_version = _affordable_at = _unshared_due_at = 0
    _unshared = 1.0
    _measured = (0, 0, 0)
    """The version of the processes at the last `measure`, with their CPU time and memory."""

    def __init__(
        self, start: Start, pid: int, started_at: int, sample_at: int = 0, earlier_cpu_ms: int = 0
    ) -> None:
        """An interpreter passes on its own `sample_at`, or none of its short calls would be measured.

        `earlier_cpu_ms` is the CPU time that the interpreter had used before this call.
        """
        self.key = start.key
        self.limit_ms = start.limit_ms
        self._start = start
        self._grace_ms = start.grace_ms
        self._pid = pid
        self.guests: set[int] = set()
        """The attempt's tunnel processes. `dibs.worker.keeper.tunnels.process` describes them."""
        self.helpers: set[int] = set()
        """The keeper's children that call a GPU's driver. They are no part of the job."""
        self._started_at = started_at
        self._began = clock.steady()
        self.sample_at = min(sample_at or NEVER, self._began + _FIRST_SAMPLE_MS)
        self._earlier_cpu_ms = earlier_cpu_ms

    @cached_property
    def _processes(self) -> Descendants:
        return Descendants()

    @cached_property
    def _mem_limit_bytes(self) -> int | None:
        return mem_limit_bytes(self._start)

    @property
    def command_pid(self) -> int | None:
        """The id of the attempt's first process, or None once the attempt takes no more guests."""
        return self._pid if self._status is None and not self._finished else None

    def command_pids(self) -> list[int]:
        """Lists the attempt's first process, and then its others. There are none once the first has gone."""
        if not self.command_pid:
            return []
        pids = self._without_guests(linux.descendants(os.getpid()))
        if self._start.files and self._start.files.image:
            return engines.commands_among(pids) or [self._pid]
        return list(dict.fromkeys([self._pid, *pids]))

    def job_pids(self) -> list[int]:
        """Lists the job's processes and the commands of its guests, with parents before their children."""
        return self._own_pids(linux.descendants(os.getpid()))

    @property
    def stopping(self) -> bool:
        return self._cause is not None

    @property
    def ending(self) -> bool:
        """Whether the attempt is being stopped, or its command has exited."""
        return self._term_at != NEVER

    @property
    def paused_ms(self) -> int:
        """For how long in all the clock of the time limit has stood still."""
        return self._paused_ms + (0 if self._paused_at is None else clock.steady() - self._paused_at)

    def stop_clock(self) -> None:
        """Suspends the time limit and its warning signal until `start_clock`."""
        self._paused_ms, self._paused_at = self.paused_ms, clock.steady()

    def start_clock(self) -> None:
        self._paused_ms, self._paused_at = self.paused_ms, None

    def allow_memory(self, extra_bytes: int) -> None:
        """Sets how much of the processes' memory is that of their GPUs, and so does not count."""
        self._extra_bytes, self._most_extra_bytes = extra_bytes, max(self._most_extra_bytes, extra_bytes)

    def stop(self, reason: Reason, detail: str | None = None, grace_ms: int | None = None) -> None:
        """Arranges to send TERM, and KILL after the grace period. `grace_ms` can only shorten that period."""
        if grace_ms is not None:
            self.shorten_grace(grace_ms)
        if self._cause is None and self._status is None:
            self._cause = (reason, detail)
        self._term_at = min(self._term_at, clock.steady())

    def shorten_grace(self, grace_ms: int) -> None:
        self._grace_ms = min(self._grace_ms, grace_ms)
        if self._kill_at != NEVER:
            self._kill_at = min(self._kill_at, clock.steady() + grace_ms)

    @property
    def due_at(self) -> int:
        """When `advance` next has something to do, if no process ends first."""
        ending = self._term_at if self._kill_at == NEVER else self._kill_at
        due_at = ending if ending < self.sample_at else self.sample_at
        return due_at if self.limit_ms is None else min(due_at, *self._limit_times())

    def _limit_times(self) -> tuple[int, int]:
        """Returns the times at which the warning signal and the time limit are due."""
        if self.limit_ms is None or self._cause or self._status is not None or self._paused_at is not None:
            return NEVER, NEVER
        end, warning = self._began + self._paused_ms + self.limit_ms, self._start.warning
        # A time limit that has been extended gets a new warning.
        return end - warning[1] if warning and self._warned_for != self.limit_ms else NEVER, end

    def advance(self) -> Result | None:
        """Reaps, measures and signals processes as is due. Returns the result once no process is left."""
        if self._reap():
            return Result(self.key, self._started_at, self._outcome())
        now = clock.steady()
        warn_at, end = self._limit_times()
        if now >= warn_at and self._start.warning:
            self._warned_for = self.limit_ms
            number = signal.Signals[self._start.warning[0]]
            signal_all(linux.topmost_handlers(self._pid, number) or [self._pid], number)
        if now >= end:
            self.stop(Reason.TIMEOUT, f"it reached its time limit of {format_duration(self.limit_ms or 0)}")
        if now >= self.sample_at:
            self._sample(now)
        if now >= self._kill_at:
            signal_all(linux.descendants(os.getpid()), signal.SIGKILL)
            self._kill_at = now + _KILL_AGAIN_MS
        elif now >= self._term_at and self._kill_at == NEVER:
            pids = self._without_guests(linux.descendants(os.getpid()))
            if self._start.files and self._start.files.image and self._status is None:
                # With Docker, the job's processes are not descendants. Its client passes the signal on.
                pids = engines.commands_among(pids) or [self._pid]
            elif batch_runtime.is_script(self._start.argv) and self._status is None:
                pids = engines.without_file_servers(pids)  # Its srun may have started containers.
            signal_all(pids, signal.SIGTERM)
            signal_all(pids, signal.SIGCONT)
            self._kill_at = now + self._grace_ms
        return None

    def _reap(self) -> bool:
        """Reaps ended children. Returns True if none is left, which for a subreaper means no descendants."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if not pid:
                return False
            if pid in self.helpers:
                self.helpers.remove(pid)
                continue
            self._cpu_s += usage.ru_utime + usage.ru_stime
            self._largest_bytes = max(self._largest_bytes, usage.ru_maxrss * 1024)
            if pid == self._pid and self._status is None:
                self._status = os.waitstatus_to_exitcode(status)
                self._term_at = min(self._term_at, clock.steady() + _STRAGGLER_MS)
                if self.guests:
                    signal_all(self.guests, signal.SIGTERM)
            elif pid in self.guests:
                self._guest_left(pid)

    def add_guest(self, pid: int, on_guests_left: Callable[[], None]) -> None:
        """`on_guests_left` is called when the last guest has gone, if the command is still running."""
        self.guests.add(pid)
        self._on_guests_left = on_guests_left
        self._processes.invalidate()

    def _guest_left(self, pid: int) -> None:
        self.guests.remove(pid)
        if not self.guests and self._status is None and self._on_guests_left:
            self._on_guests_left()

    def finish(self) -> None:
        """Ends the attempt as a success, whatever its command makes of TERM."""
        self._finished = True
        self._term_at = min(self._term_at, clock.steady())

    def _without_guests(self, pids: list[int]) -> list[int]:
        theirs = {pid for guest in self.guests for pid in (guest, *linux.descendants(guest))}
        return [pid for pid in pids if pid not in theirs and pid not in self.helpers]

    def _evict_guests(self, pids: list[int], limit_bytes: int) -> bool:
        """Has the guests' commands killed, if the job would be within its memory limit without them."""
        if not self.guests or sum(map(linux.proportional_bytes, self._without_guests(pids))) > limit_bytes:
            return False
        signal_all(filter(linux.descendants, self.guests), EVICT_GUEST)
        return True

    def measure(self) -> tuple[int, int]:
        """Returns the CPU time that the attempt has used so far, and the memory that it uses now."""
        now, processes = clock.steady(), self._processes
        if affordable := now >= self._affordable_at:
            self._sample(now)
        else:
            processes.refresh()
        if self._measured[0] != processes.version:
            pids = self._own_pids(processes.pids)
            rss_bytes = self._rss_bytes if affordable else sum(linux.resident_bytes(pid)[0] for pid in pids)
            if len(pids) > 1 and rss_bytes and now >= self._unshared_due_at:
                self._proportional_bytes(pids, rss_bytes)
            mem_bytes = round(rss_bytes * self._unshared) if len(pids) > 1 else rss_bytes
            self._measured = processes.version, sum(map(linux.cpu_ms, processes.pids)), mem_bytes
        _, cpu_ms, mem_bytes = self._measured
        return round(self._cpu_s * 1000) + cpu_ms - self._earlier_cpu_ms, mem_bytes

    def _sample(self, now: int) -> None:
        began_s, processes = time.process_time(), self._processes
        processes.refresh()
        # NVML's figure may be less than the RAM that the driver takes for a GPU's memory.
        off_gpu = self._paused_at is not None and self._extra_bytes
        if processes.version != self._sampled_version and not off_gpu:
            self._sampled_version = processes.version
            self._check_memory(self._own_pids(processes.pids))
        longest_ms = _SAMPLE_MS if self._mem_limit_bytes else _UNLIMITED_SAMPLE_MS
        pause_ms = min(max(_FIRST_SAMPLE_MS, (now - self._began) // 4), longest_ms)
        self._affordable_at = now + _SAMPLE_COST_FACTOR * round(1000 * (time.process_time() - began_s))
        self.sample_at = max(now + pause_ms, self._affordable_at)

    def _own_pids(self, pids: list[int]) -> list[int]:
        """Picks the processes whose memory counts. The guests are dibs's own, like the keeper."""
        return [pid for pid in pids if pid not in self.guests and pid not in self.helpers]

    def _proportional_bytes(self, pids: list[int], rss_bytes: int) -> int:
        """Returns the processes' PSS, and notes its ratio to their RSS, for the estimates of `measure`."""
        began_s = time.process_time()
        used = sum(map(linux.proportional_bytes, pids))
        self._unshared = min(1.0, used / rss_bytes)
        self._unshared_due_at = clock.steady() + round(
            _PSS_COST_FACTOR * 1000 * (time.process_time() - began_s)
        )
        return used

    def _check_memory(self, pids: list[int]) -> None:
        """Updates the peak, and enforces the memory limit."""
        resident, limit = [linux.resident_bytes(pid) for pid in pids], self._mem_limit_bytes
        self._rss_bytes = sum(own for own, _ in resident)
        self._cache_bytes = max([self._cache_bytes, *(cache for _, cache in resident)])
        # RSS is cheap and never less than PSS, so PSS is read only when it could be a new peak.
        if self._rss_bytes - self._extra_bytes > self.peak_bytes:
            used = self._proportional_bytes(pids, self._rss_bytes) - self._extra_bytes
            if limit and used > limit:
                # Processes that start or exit meanwhile can inflate a reading, so a second one must agree.
                used = min(used, sum(map(linux.proportional_bytes, pids)))
            if limit and used > limit and self._evict_guests(pids, limit):
                used = limit
            self.peak_bytes = max(self.peak_bytes, used)
            if limit and used > limit:
                self.stop(
                    Reason.MEMORY, f"it used {format_size(used)}, over its {format_size(limit)} of memory"
                )
                self._kill_at = 0  # A grace period would let it go on growing.

    def _outcome(self) -> Outcome:
        status = 0 if self._finished else self._status or 0
        reason: Reason | None = None
        detail = None
        if self._cause:
            reason, detail = self._cause
        elif status < 0:
            reason, detail = Reason.SIGNAL, f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        elif status:
            reason = Reason.EXIT
        # The kernel's own peak catches what falls between samples. But that peak starts from the keeper's
        # size, and it includes page cache, which can be subtracted only as far as the samples have seen it.
        peak_bytes = self.peak_bytes
        if not peak_bytes or self._largest_bytes > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024:
            peak_bytes = max(peak_bytes, self._largest_bytes - self._cache_bytes - self._most_extra_bytes)
        exit_code = 128 - status if status < 0 else status
        return Outcome(clock.now(), reason, exit_code, detail, peak_bytes, round(self._cpu_s * 1000))


def kill_all() -> None:
    """Kills all the keeper's descendants, and returns once they have gone."""
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_all(linux.descendants(os.getpid()), signal.SIGKILL)
                time.sleep(0.001)


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
