"""What a worker holds and what it owes the server. No I/O: each method returns orders for the keepers."""

from dibs.model.messages import Ack, Discard, Keys, Limit, Recall, Report, Result, Start, Status, Stop, Unfit
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts

KeeperOrder = Start | Stop | Limit | Keys | Discard

_FEW_LEFT = 8
"""A report may wait for company while the window holds more tasks than this."""


class Agent:
    def __init__(self, total: Amounts = ()) -> None:
        self._total = dict(total)
        self.running: dict[AttemptKey, tuple[int, Amounts]] = {}
        self.results: dict[AttemptKey, Result] = {}
        """Kept until the server acknowledges them."""
        self.staged: dict[AttemptKey, bool] = {}
        """Attempts that were sent to prepare, each with whether it has."""
        self._window: dict[AttemptKey, tuple[int, Start]] = {}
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
        for key, ready in self.staged.items():
            (report.prepared if ready else report.preparing).append(key)
        return report

    def disconnected(self) -> None:
        """The window can no longer be recalled, so it is given up."""
        self._window.clear()

    def obey(self, order: KeeperOrder | Recall | Ack, now: int) -> list[KeeperOrder]:
        if isinstance(order, Start):
            return self._start(order, now)
        if isinstance(order, Ack):
            for key in order.keys:
                self.results.pop(key, None)
        elif isinstance(order, Recall):
            self._give_back(list(self._window))
        elif isinstance(order, Discard):
            return [order] if self.staged.pop(order.key, None) is not None else []
        elif order.key in self.staged:
            return [order] if isinstance(order, Stop | Limit) else []
        elif order.key in self._window:
            self._give_back([order.key])
        elif order.key in self.running:
            return [order]
        return []

    def _start(self, start: Start, now: int) -> list[KeeperOrder]:
        if start.key in self.running or start.key in self.results:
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

    def ended(self, result: Result, now: int) -> list[KeeperOrder]:
        self.staged.pop(result.key, None)
        _, grant = self.running.pop(result.key, (0, ()))
        self.results[result.key] = result
        self._report().results.append(result)
        key = next((key for key, (_, start) in self._window.items() if start.grant == grant), None)
        if key is None:
            return []
        if self._window[key][0] < now:
            self._give_back(list(self._window))
            return []
        _, start = self._window.pop(key)
        self.running[key] = (now, grant)
        self._report().started.append((key, now))
        return [start]

    def declined(self, key: AttemptKey, reason: str) -> None:
        """A keeper could not begin the attempt, through no fault of the job's."""
        self.gave_up(key)
        self.set_status(Status(reason, self._status.foreign_devices))

    def unfit(self, unfit: Unfit) -> None:
        if self._drop(unfit.key):
            self._report().unfit.append(unfit)
        self._give_back(list(self._window))

    def cancel_everything(self) -> list[KeeperOrder]:
        self._cancelling = True
        self._report().cancelled += self.running
        return [Stop(key) for key in (*self.running, *self.staged)]

    def set_status(self, status: Status) -> None:
        if status != self._status:
            self._status = self._report().status = status
        if status.paused:
            self._give_back(list(self._window))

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

    def _give_back(self, keys: list[AttemptKey]) -> None:
        for key in keys:
            del self._window[key]
            self._report().returned.append(key)

    def _report(self) -> Report:
        if self._news is None:
            self._news = Report(0)
        return self._news
