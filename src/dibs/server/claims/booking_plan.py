"""Plans a booking, a recurring booking, downtime or a booked workflow, and commits all of it or none."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

from msgspec.structs import replace

from dibs.core.events import Book, EndClaims
from dibs.core.view import SlotSearch
from dibs.model.errors import BusyError, DibsError, InvalidError, NotAllowedError
from dibs.model.records import Claim
from dibs.model.resources import CPU, Needs, Shape, amounts_to_json, device_ids, settled
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.server.api.principal import Principal
from dibs.server.claims import site_resources, workflow_slots
from dibs.server.claims.booking_times import Times
from dibs.server.claims.gpu_share import with_share
from dibs.server.claims.holders import holders
from dibs.server.claims.schemas import Availability, BookingChange, BookingSpec, Slot, When
from dibs.server.claims.slot_finder import SlotFinder
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import submit, validate
from dibs.server.jobs.bulk.pieces import PIECE
from dibs.server.jobs.validate import ValidatedJob
from dibs.system import clock

_LEAD_MS_PER_STEP = 0.5
"""A large workflow with no `at` starts this much later, or its first slots would pass as it is booked."""

Search = Generator[None, None, None]
"""The work of filling a plan. It yields after each booking, where its caller may pause."""


def refusal_hint(answer: SlotSearch, search_helps: bool) -> str:
    if answer.over_limit:
        return "keep within that limit, or ask an admin to raise it with dibs quota set"
    if answer.unknown:
        return "dibs worker ls shows the state of the workers"
    return (
        "--asap finds the earliest slot that is free" if search_helps else "dibs book ls shows what is booked"
    )


def _extent(booking: Claim) -> tuple[Shape, int, int]:
    return booking.shape, booking.start, booking.end


class Plan:
    """Finds slots for the bookings of one request, and then books them.

    To book, create the plan, run its `Search` and call `take` in the same step of the commit loop, so that
    nothing can change between the check and the booking. `paced_planning` does that. `large_bookings` instead
    runs each part of the `Search` inside `holding`.
    """

    def __init__(
        self,
        commit_loop: CommitLoop,
        caller: Principal,
        when: When,
        draft: "Plan | None" = None,
        in_pieces: bool = False,
    ) -> None:
        """`draft` is an earlier plan for the same request, whose slots are tried before any others.

        A plan that is booked `in_pieces` displaces nothing, since that could not be undone.
        """
        self._commit_loop = commit_loop
        self._caller = caller
        self._when = when
        self._now = max(commit_loop.now, clock.now())
        self._is_draft = draft is None
        self._slots = SlotFinder(
            commit_loop.view.planner(self._now), when.preempt and not in_pieces, caller.admin
        )
        self._times_from = self._now
        """The time from which the request's own times count."""
        self._free_from = 0
        """From when the site resources that a workflow holds are free."""
        if draft:
            self._follow(draft, in_pieces)
        self._times = Times(when, self._times_from)
        self._validated_jobs: dict[str, ValidatedJob] = {}
        self._search_helps = not when.asap
        """Whether the request could be repeated with `--asap`."""
        self._share_notes: list[str] = []
        self._are_new = False
        self._held = 0
        """How many of the bookings have been made, as tentative ones."""

    def _follow(self, draft: "Plan", in_pieces: bool) -> None:
        from_now = self._when.at is None
        if in_pieces and from_now and draft._validated_jobs:
            self._times_from += int(_LEAD_MS_PER_STEP * len(draft.bookings))
        self._slots.follow(draft._slots, age_ms := self._times_from - draft._times_from)
        if in_pieces and draft._free_from:
            # Slots that are held cannot be planned again, and a grace period moves along with the clock.
            self._free_from = draft._free_from + age_ms * from_now

    @property
    def bookings(self) -> list[Claim]:
        return self._slots.bookings

    @property
    def displaced(self) -> list[int]:
        return self._slots.displaced

    @property
    def misses(self) -> int:
        return self._slots.misses

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets the site change during a `Search`. The plan is then good only as a draft or for a check."""
        with self._slots.planner.suspended():
            yield
            for claim_id, booking in enumerate(
                self.bookings * self._are_new, self._commit_loop.store.next_id()
            ):
                booking.id = claim_id  # Real claims may have taken the ids.

    @property
    def is_large(self) -> bool:
        """Whether the bookings are too many for one commit, and could be taken back once they are held."""
        return self._are_new and len(self.bookings) > PIECE and not self.displaced

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Makes tentative bookings of the slots that the `Search` finds in a block. Use it inside a step."""
        self._slots.planner = self._commit_loop.view.planner(max(self._now, self._commit_loop.now))
        try:
            yield
            self.check_available()
        finally:
            self._slots.planner.clear()
        found, self._held = self.bookings[self._held :], len(self.bookings)
        tentative = partial(replace, state=ClaimState.TENTATIVE, expires_at=NEVER)
        self._commit_loop.apply(Book([tentative(one, series=self.bookings[0].id) for one in found]))

    def check_held(self) -> None:
        """Raises BusyError if a tentative booking has since been ended or changed."""
        claims = self._commit_loop.view.claims
        for booking in self.bookings:
            held = claims.get(booking.id)
            if not (held and held.awaits_its_series and _extent(held) == _extent(booking)):
                raise BusyError(
                    f"unavailable: the slot at {self._times.local(booking.start)} was taken while the rest "
                    "were being booked",
                    "try again",
                )

    def new(self, spec: BookingSpec, validated_jobs: dict[str, ValidatedJob]) -> Search:
        """Plans new bookings. `validated_jobs` are the steps of the spec's workflow, if it has one."""
        self._validated_jobs, self._are_new = validated_jobs, True
        self._search_helps &= spec.cron is None
        commit_loop, caller = self._commit_loop, self._caller
        validate.check_label(spec.name)
        wanted = Claim(
            0,
            Kind.BOOKING,
            caller.user,
            site_resources.alone(spec.needs, caller.user, commit_loop.settings)
            or validate.shape(spec.needs, caller.user, commit_loop.settings),
            ClaimState.CONFIRMED,
            self._now,
        )
        wanted.priority, wanted.name, wanted.start = (
            validate.parse_priority(spec.priority),
            spec.name,
            self._times.start(),
        )
        if spec.downtime is None:
            wanted.group = commit_loop.view.choose_group(caller.user, spec.group)
        commit_loop.view.check_priority(caller.user, wanted.group, wanted.priority, caller.admin)
        if spec.downtime is not None:
            if not caller.admin:
                raise NotAllowedError("only an admin may book downtime")
            if spec.needs != Needs():
                raise InvalidError("downtime takes a whole worker, so it has no needs")
            wanted.kind, wanted.shape = Kind.DOWNTIME, Shape(((CPU, 1),), worker=spec.downtime)
        if spec.workflow:
            yield from self._workflow(spec, wanted)
            return
        with self._provisionally():
            commit_loop.view.check_booking_needs(wanted)
            length_ms = self._times.length(spec, wanted.start)
            starts = self._times.firings(spec, wanted.start, length_ms) if spec.cron else [wanted.start]
            if spec.share:
                wanted, self._share_notes = with_share(
                    replace(wanted, start=starts[0], end=starts[0] + length_ms),
                    spec.needs,
                    commit_loop.view.workers,
                    lambda one: self._slots.search(one, spec.asap),
                )
            for start in starts:
                if not self._add(replace(wanted, start=start, end=start + length_ms), spec.asap):
                    break
                yield

    def _workflow(self, spec: BookingSpec, wanted: Claim) -> Search:
        """Plans the steps, and one more booking for the site resources that are held across them.

        If those are not free for that long, the steps that use them are planned again from when they are.
        """
        workflow_slots.check_spec(spec, holds := not wanted.shape.needs_worker)
        view, users = self._commit_loop.view, list[str]()
        if holds:
            view.check_booking_needs(wanted)
            self._validated_jobs, users = site_resources.share_among_steps(wanted.shape, self._validated_jobs)
        if self._is_draft:
            yield from submit.Submission(
                self._commit_loop, self._caller, self._validated_jobs, numbered=False
            ).rehearse()
        may_wait = spec.asap or next(iter(self._validated_jobs)) not in users
        for tries_left in reversed(range(site_resources.MOST_REPLANS)):
            self._slots.forget_slots()
            not_before = dict.fromkeys(users, max(wanted.start, self._free_from))
            with self._provisionally():
                yield from self._steps(spec, wanted, not_before)
                if self._slots.refusal or not holds:
                    return
                hold = site_resources.spanning(
                    wanted, [one for one in self.bookings if one.name in not_before]
                )
                if not self._add(hold, may_wait and tries_left > 0):
                    return
            if self.bookings[-1].start == hold.start:
                return
            if self._held:
                raise BusyError(f"unavailable: {hold.name} was taken while the steps were being booked")
            self._free_from = self.bookings[-1].start

    def _steps(self, spec: BookingSpec, wanted: Claim, not_before: dict[str, int]) -> Search:
        """Plans each step in the earliest slot after its dependencies. Only the first has a set start."""
        ends: dict[str, int] = {}
        for step, validated in self._validated_jobs.items():
            workflow_slots.check_step(step, validated, ends)
            shape, length_ms = workflow_slots.size(
                step, validated, validated.scheduling.shape, self._commit_loop.view, wanted.user
            )
            start = max([not_before.get(step, wanted.start), *(ends[name] for _, name in validated.after)])
            slot = replace(wanted, name=step, step=True, shape=shape, start=start, end=start + length_ms)
            if not self._add(slot, spec.asap or bool(ends)):
                return
            ends[step] = self.bookings[-1].end
            yield

    def move(self, booking: Claim) -> Search:
        start = self._times.moved(booking)
        # The booking's jobs may rely on the amount that was granted for a range such as `--cpu 2..8`.
        shape = settled(booking.shape, booking.grant)
        wanted = replace(
            booking, shape=shape, worker=None, grant=(), start=start, end=start + booking.end - booking.start
        )
        self._slots.find(wanted, self._when.asap)
        yield

    def change(self, booking: Claim, change: BookingChange) -> Search:
        """Plans new edges or needs for a booking, and with `series` for the later ones of its series."""
        start, end = self._times.edges(booking, change)
        validate.check_label(change.name or None)
        if change.needs != Needs() and booking.kind is Kind.DOWNTIME:
            raise InvalidError("downtime takes a whole worker, so it has no needs")
        if change.series and not booking.recurs:
            raise InvalidError(f"{booking.kind} {booking.id} is not one of a recurring series")
        claims = self._commit_loop.view.claims
        others = claims.values() if change.series else ()
        ids = sorted(one.id for one in others if one.series == booking.series and one.id > booking.id)
        # Each is looked up in its turn, since it may move or end while a draft pauses.
        later = (one for one in map(claims.get, ids) if one and one.state in LIVE_CLAIM)
        self._search_helps = False
        with self._provisionally():
            for one in chain([booking], later):
                if not self._resize(
                    self._times.shifted(one, start - booking.start, end - booking.end), change
                ):
                    break
                if change.name is not None:
                    self.bookings[-1].name = change.name or None
                self._slots.planner.add(self.bookings[-1])
                yield

    def _resize(self, wanted: Claim, change: BookingChange) -> bool:
        """Finds a place for one changed booking. With the same needs, it keeps its worker and its GPUs."""
        view, start = self._commit_loop.view, wanted.start
        if change.needs == Needs():
            return self._slots.find(wanted, asap=False)
        base = settled(wanted.shape, wanted.grant)
        if change.needs.gpu is not None:  # A new number of GPUs replaces the ids that were named.
            base = replace(base, device=None)
        shape = site_resources.resized(wanted, change.needs, base, self._commit_loop.settings)
        wanted = replace(wanted, shape=shape, grant=(), start=max(start, self._now))
        if not self._slots.planner.find(wanted).booking:
            view.check_booking_needs(wanted)
            if not wanted.holds_capacity and (change.needs.require or not shape.device):
                wanted.worker = None
            elif shape.worker not in (None, wanted.worker) or not view.could_hold(
                replace(shape, worker=wanted.worker)
            ):
                raise InvalidError(
                    f"booking {wanted.id} stays on {wanted.worker}, which could never hold that",
                    "make another booking with dibs book add",
                )
        if not self._slots.find(wanted, asap=False):
            return False
        self.bookings[-1].start = start
        if jobs := view.jobs_left_out(self.bookings[-1]):
            raise BusyError(
                f"booking {wanted.id} would be too small for {view.name_holders(jobs)}",
                "wait for its jobs to end, or cancel them",
            )
        return True

    @contextmanager
    def _provisionally(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._slots.planner.clear()

    def _add(self, wanted: Claim, asap: bool) -> bool:
        follows = len(self.bookings) > self._held
        wanted.id = self.bookings[-1].id + 1 if follows else self._commit_loop.store.next_id()
        if found := self._slots.find(wanted, asap):
            self._slots.planner.add(self.bookings[-1])
        return found

    def availability(self) -> Availability:
        named = self._commit_loop.view.name_holders
        if self._slots.refusal:
            wanted, answer = self._slots.refusal
            cause = answer.cause or f"the capacity is {answer.obstacle(named)}"
            if self._when.asap and not (answer.cause or answer.earmarked):
                cause += ", with no end"
            step = f"{'' if wanted.held_for else 'step '}{wanted.name}: " if self._validated_jobs else ""
            return Availability(
                available=None if answer.unknown else False,
                blocked_by=list(map(str, filter(None, answer.in_the_way))),
                warnings=[f"{step}at {self._times.local(wanted.start)}, {cause}"],
                hint=refusal_hint(answer, self._search_helps),
                holders=list(holders(self._commit_loop, answer)),
            )
        return Availability(
            available=True,
            start=rfc3339(min(booking.start for booking in self.bookings)),
            end=rfc3339(max(booking.end for booking in self.bookings)),
            workers=list(dict.fromkeys(booking.worker or "" for booking in self.bookings)),
            displaces=list(map(str, self.displaced)),
            warnings=self.warnings(),
            slots=[
                Slot(
                    b.name,
                    rfc3339(b.start),
                    rfc3339(b.end),
                    b.worker or "",
                    self._commit_loop.name,
                    device_ids(b.grant),
                    amounts_to_json(b.grant),
                )
                for b in self.bookings
            ],
        )

    def warnings(self) -> list[str]:
        displacement = [self._displacement()] if self.displaced else []
        late = [] if self._are_new else self._late_jobs()
        return displacement + late + self._times.notes + self._share_notes

    def _late_jobs(self) -> list[str]:
        view = self._commit_loop.view
        return [
            f"booking {booking.id} ends before the --at of {view.name_holders(jobs)}, which would never run; "
            f"dibs update {jobs[0]} --at TIME changes that"
            for booking in self.bookings
            if (jobs := view.jobs_delayed_past(booking))
        ]

    def _displacement(self) -> str:
        view = self._commit_loop.view
        ends = [view.end_of(view.claims[holder]) for holder in self.displaced if holder in view.claims]
        lost = (
            f"; a claim loses all its time from the clash on, here up to {self._times.local(max(ends))}"
            if ends
            else ""
        )
        return f"it displaces {view.name_holders(self.displaced)}{lost}"

    def check_available(self) -> None:
        if self._slots.refusal:
            found = self.availability()
            raise BusyError(f"unavailable: {found.warnings[0]}", found.hint)

    def steps_in_slots(self) -> Iterator[tuple[str, ValidatedJob]]:
        """Yields a workflow's steps, each with its job submitted to its slot."""
        for (step, job), slot in zip(self._validated_jobs.items(), self.bookings, strict=False):
            yield step, replace(job, scheduling=replace(job.scheduling, claim=slot.id))

    def take(self) -> dict[str, int]:
        """Books the slots of a plan that has passed `check_available`. Returns a workflow's job ids."""
        commit_loop = self._commit_loop
        for booking in self.bookings if len(self.bookings) > 1 else ():
            booking.series = booking.series or self.bookings[0].id
        commit_loop.now = self._now
        commit_loop.apply(Book(self.bookings, self.displaced))
        if not self._validated_jobs:
            return {}
        try:
            return submit.Submission(commit_loop, self._caller, dict(self.steps_in_slots())).commit()
        except DibsError:
            commit_loop.apply(EndClaims([booking.id for booking in self.bookings]))
            raise
