"""What a worker holds and what it owes the server. No I/O: each method returns orders for the keepers."""

from collections.abc import Iterable
from itertools import islice, takewhile

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import (
    Ack,
    CannotRunHere,
    Discard,
    Keys,
    Limit,
    Recall,
    Report,
    Result,
    Start,
    Status,
    StopAttempt,
)
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts

KeeperOrder = Start | StopAttempt | Limit | Keys | Discard | Recall

_FEW_LEFT = 8
"""A report may wait for company while the window holds more tasks than this."""
_LINED_UP_MS = 100
"""The longest that a task waits in a lineup. It then returns to the window, for any keeper."""


class WorkerStateMachine:
    def __init__(self, total: Amounts = ()) -> None:
        self._total = dict(total)
        self.running: dict[AttemptKey, tuple[int, Amounts]] = {}
        self.results: dict[AttemptKey, Result] = {}
        """Kept until the server acknowledges them."""
        self.staged: dict[AttemptKey, bool] = {}
        """Attempts that were sent to prepare, each with whether it has."""
        self._window: dict[AttemptKey, tuple[int, Start]] = {}
        """Each with the latest that it may start."""
        self._lined_up: dict[AttemptKey, tuple[int, Start]] = {}
        """The part of the window that keepers have. One that is to be given back is marked as late."""
        self._status = Status()
        self._cancelling = False
        self._news: Report | None = None

    def adopt(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        self.running[key] = (started_at, grant)

    def everything(self, now: int) -> Report:
        """The report that opens a session."""
        self._news = None
        started = [(key, started_at) for key, (started_at, _) in self.running.items()]
        cancelled = [*self.running, *self.results] if self._cancelling else []
        report = Report(now, started, list(self.results.values()), status=self._status, cancelled=cancelled)
        report.lined_up = list(self._lined_up)
        for key, ready in self.staged.items():
            (report.prepared if ready else report.preparing).append(key)
        return report

    def disconnected(self) -> None:
        """The window can no longer be recalled, so it is given up."""
        self._window.clear()
        self._give_all_back()

    def obey(self, order: KeeperOrder | Ack, now: int) -> list[KeeperOrder]:
        if isinstance(order, Start):
            return self._start(order, now)
        if isinstance(order, Ack):
            for key in order.keys:
                self.results.pop(key, None)
        elif isinstance(order, Recall):
            self._give_all_back()
            return [order] if self._lined_up else []
        elif isinstance(order, Discard):
            return [order] if self.staged.pop(order.key, None) is not None else []
        elif order.key in self.staged:
            return [order] if isinstance(order, StopAttempt | Limit) else []
        elif order.key in self._window:
            self._give_back([order.key])
        elif order.key in self._lined_up:
            self._lined_up[order.key] = (0, self._lined_up[order.key][1])
            return [order]
        elif order.key in self.running:
            return [order]
        return []

    def _start(self, start: Start, now: int) -> list[KeeperOrder]:
        if start.key in self.running or start.key in self.results or start.key in self._lined_up:
            return []
        if start.prepare_only and not self._status.paused:
            known = start.key in self.staged
            self.staged.setdefault(start.key, False)
            return [] if known else [start]
        # Unless it starts, what was prepared for it is of no more use.
        unused: list[KeeperOrder] = (
            [Discard(start.key)] if self.staged.pop(start.key, None) is not None else []
        )
        replaceable = start.window_ms is None or any(start.grant == held[1] for held in self.running.values())
        if self._status.paused or not replaceable:
            self._report().returned.append(start.key)
            return unused
        if start.window_ms is not None:
            self._window[start.key] = (now + start.window_ms, start)
            return []
        if not self._has_room(start.grant):
            self._report().refused.append(start.key)
            return unused
        self.running[start.key] = (now, start.grant)
        return [start]

    def _has_room(self, grant: Amounts) -> bool:
        """The server keeps this count too. Whatever it may believe, the machine is not overfilled."""
        free = self.free()
        return all(amount <= free.get(name, amount) for name, amount in grant)

    def free(self) -> dict[str, int]:
        left = self._total.copy()
        for _, held in self.running.values():
            for name, amount in held:
                if name in left:
                    left[name] -= amount
        return left

    def prepared(self, key: AttemptKey) -> None:
        if key in self.staged:
            self.staged[key] = True
            self._report().prepared.append(key)

    def gave_up(self, key: AttemptKey) -> None:
        """It stopped preparing, and nothing of it is left."""
        if self._drop(key):
            self._report().returned.append(key)

    def _drop(self, key: AttemptKey) -> bool:
        return self.running.pop(key, None) is not None or self.staged.pop(key, None) is not None

    def ended(self, result: Result, now: int, successor: AttemptKey | None = None) -> list[KeeperOrder]:
        """`successor` was next in its keeper's lineup, and so has begun."""
        self.staged.pop(result.key, None)
        _, grant = self.running.pop(result.key, (0, ()))
        self.results[result.key] = result
        self._report().results.append(result)
        if successor:
            del self._lined_up[successor]
            self._replace(successor, result.outcome.ended_at, grant)
            return []
        key = next((key for key, (_, start) in self._window.items() if start.grant == grant), None)
        if key is None:
            return []
        if self._window[key][0] < now:
            self._give_all_back()
            return []
        _, start = self._window.pop(key)
        self._replace(key, now, grant)
        return [start]

    def _replace(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        self.running[key] = (started_at, grant)
        self._report().started.append((key, started_at))
        if self._cancelling:
            self._report().cancelled.append(key)

    def line_up(self, like: Start, most: int, now: int) -> tuple[int, list[Start]]:
        """Takes from the window for a keeper that runs the like. Also gives the latest they may start."""
        way = _way(like)
        share = islice(self._window.items(), min(most, len(self._window) // len(self.running)) if way else 0)
        taken = dict(takewhile(lambda item: _way(item[1][1]) == way and now <= item[1][0], share))
        for key in taken:
            self._lined_up[key] = self._window.pop(key)
        latest = min([now + _LINED_UP_MS, *(latest for latest, _ in taken.values())])
        return latest, [start for _, start in taken.values()]

    def dropped(self, keys: Iterable[AttemptKey], now: int) -> None:
        """They were lined up, and will not begin there."""
        self._window = {key: self._lined_up.pop(key) for key in keys} | self._window
        self.tick(now)

    def declined(self, key: AttemptKey, reason: str) -> None:
        """A keeper could not begin the attempt, through no fault of the job's."""
        self.gave_up(key)
        self.set_status(replace(self._status, paused=reason))

    def unfit(self, unfit: CannotRunHere) -> None:
        if self._drop(unfit.key):
            self._report().unfit.append(unfit)
        self._give_all_back()

    def cancel_everything(self) -> list[KeeperOrder]:
        self._cancelling = True
        self._report().cancelled += self.running
        return [StopAttempt(key) for key in (*self.running, *self._lined_up, *self.staged)]

    def set_status(self, status: Status) -> None:
        if status != self._status:
            self._status = self._report().status = status
        if status.paused:
            self._give_all_back()

    def tick(self, now: int) -> None:
        self._give_back([key for key, (latest, _) in self._window.items() if latest < now])

    @property
    def has_news(self) -> bool:
        return self._news is not None

    @property
    def news_can_wait(self) -> bool:
        news = self._news
        return news is not None and len(self._window) > _FEW_LEFT and not (news.returned or news.status)

    def take_news(self, now: int) -> Report | None:
        news, self._news = self._news, None
        if news:
            news.sent_at = now
        return news

    def _give_all_back(self) -> None:
        """What is lined up follows when its keeper drops it."""
        self._give_back(list(self._window))
        self._lined_up = {key: (0, start) for key, (_, start) in self._lined_up.items()}

    def _give_back(self, keys: list[AttemptKey]) -> None:
        for key in keys:
            del self._window[key]
            self._report().returned.append(key)

    def _report(self) -> Report:
        if self._news is None:
            self._news = Report(0)
        return self._news


def _way(start: Start) -> tuple[object, ...] | None:
    """Equal for attempts that are launched alike. None for one that its worker must see to itself."""
    if start.files or start.call or start.terminal or start.workspace is not None:
        return None
    return start.user, start.admin, start.grant
