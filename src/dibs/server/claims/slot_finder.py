"""Finds the slots of one request in turn, and spares itself a search of the fleet wherever it can."""

from contextlib import suppress

from msgspec.structs import replace

from dibs.core.view import Planner, SlotSearch
from dibs.model.errors import NotAllowedError
from dibs.model.records import Claim
from dibs.model.resources import Shape


class SlotFinder:
    """Collects the slots that a planner finds, with what they displace or what is in their way."""

    def __init__(self, planner: Planner, preempt: bool, admin: bool) -> None:
        self.planner = planner
        self._preempt, self._admin = preempt, admin
        self.displaced: list[int] = []
        self.refusal: tuple[Claim, SlotSearch] | None = None
        self.misses = 0
        """The number of bookings for which the draft's slot would not do."""
        self._draft: SlotFinder | None = None
        self._shifts_ms: list[int] = []
        """How far the draft's slots may have moved, with the shift that served last in front."""
        self.forget_slots()

    def follow(self, draft: "SlotFinder", age_ms: int) -> None:
        """Tries the slots that were found that long ago for the same request, before any others."""
        self._draft, self._shifts_ms = draft, [0, age_ms]

    def forget_slots(self) -> None:
        self.bookings: list[Claim] = []
        self._found: list[tuple[Claim, bool]] = []
        """The bookings, each with whether it had to be later than was asked."""
        self._searched_until: dict[tuple[Shape, int, int], int] = {}
        """For a shape and a period, the start before which earlier steps have left no such slot."""

    def find(self, wanted: Claim, asap: bool) -> bool:
        """Adds a slot to `bookings`, or else sets `refusal`. Returns whether it found one."""
        if not (answer := self._as_drafted(wanted)):
            answer = self._search_on(wanted) if asap and wanted.step else self.search(wanted, asap)
            self.misses += 1
        if answer.booking is None:
            self.refusal = wanted, answer
            return False
        self.bookings.append(answer.booking)
        self._found.append((answer.booking, (asap or wanted.step) and answer.booking.start > wanted.start))
        self.displaced += [holder for holder in answer.displaced if holder not in self.displaced]
        return True

    def _as_drafted(self, wanted: Claim) -> SlotSearch | None:
        """Tries the draft's slot. A slot behind one that starts now has moved along with the clock.

        A booking that is alone can afford a new search, and so gets the slot that is best now.
        """
        if not (draft := self._draft) or len(self._found) >= len(draft._found) or len(draft._found) == 1:
            return None
        drafted, delayed = draft._found[len(self._found)]
        if drafted.name != wanted.name and wanted.step:
            return None
        for shift_ms in self._shifts_ms if delayed else [0]:
            start = max(drafted.start + shift_ms, wanted.start) if delayed else wanted.start
            worker, end = wanted.worker or drafted.worker, start + wanted.end - wanted.start
            with suppress(NotAllowedError):  # It may not displace what is there now.
                answer = self.search(replace(wanted, worker=worker, start=start, end=end), asap=False)
                if answer.booking and all(one in draft.displaced for one in answer.displaced):
                    if delayed and shift_ms != self._shifts_ms[0]:
                        self._shifts_ms.reverse()
                    return answer
        return None

    def _search_on(self, wanted: Claim) -> SlotSearch:
        """Searches for the earliest slot, from where the last search for an equal step ended."""
        key = wanted.shape, wanted.start, wanted.end
        start = self._searched_until.get(key, wanted.start)
        answer = self.search(replace(wanted, start=start, end=start + wanted.end - wanted.start), asap=True)
        if answer.booking:
            self._searched_until[key] = answer.booking.start
        return answer

    def search(self, wanted: Claim, asap: bool) -> SlotSearch:
        return self.planner.find(wanted, asap, self._preempt, self._admin)
