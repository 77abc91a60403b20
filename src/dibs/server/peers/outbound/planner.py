"""Finds a time at which several sites are free, from this site's timeline and its peers' calendars."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from msgspec.structs import replace

from dibs.config.settings import Settings
from dibs.core.view import (
    SlotSearch,
)
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.multi_site import MultiSiteBooking, SiteBooking
from dibs.model.policy import Policy
from dibs.model.protocol.peer_messages import ANY_SITE, BookingRequest
from dibs.model.records import Claim
from dibs.model.resources import (
    Needs,
    Shape,
    amounts_to_json,
    describe,
    device_ids,
    is_named,
    parse_shape,
    settled,
    written,
)
from dibs.model.states import ClaimState, Kind
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.model.text.units import SECOND, format_duration
from dibs.server.claims import paced_planning, site_resources, workflow_slots
from dibs.server.claims.booking_plan import Search, refusal_hint
from dibs.server.claims.booking_times import Times
from dibs.server.claims.gpu_share import with_share
from dibs.server.claims.holders import holders
from dibs.server.claims.schemas import Availability, BookingSpec, Slot, When
from dibs.server.jobs import validate
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.peers.outbound.calendar_cache import US
from dibs.server.process.state import RequestContext
from dibs.system import clock

_SKEW_MS = 2 * SECOND
_LEAD_MS = 3 * SECOND
"""Extra time for a job at a peer to yield, since it is signalled only when the hold reaches its site."""


def choices(context: RequestContext, spec: BookingSpec, validated: ValidatedJob) -> list[str]:
    """Returns the sites at which a step of a workflow may run."""
    own, named = context.commit_loop.name, validated.spec.site
    if named not in (None, ANY_SITE):
        return [named or ""]
    return list(dict.fromkeys(spec.site)) or [own, *(context.leader.peers.contacts if named else ())]


def peers_needed(
    context: RequestContext, spec: BookingSpec, validated_jobs: Mapping[str, ValidatedJob]
) -> list[str]:
    names = [name for validated in validated_jobs.values() for name in choices(context, spec, validated)]
    return others(context, [*spec.site, *names])


def others(context: RequestContext, names: Iterable[str]) -> list[str]:
    """Returns the names that are peers, without duplicates or this site's own. Refuses unknown names."""
    own, names = context.commit_loop.name, list(names)
    if ANY_SITE in names and own != ANY_SITE:
        raise InvalidError("only a step of a workflow can go to any site", "name each with --site")
    return [name for name in dict.fromkeys(names) if name != own and context.leader.peers.named(name, [own])]


class CandidateSite:
    """One site that a plan may book at: this site, or the model of a peer."""

    def __init__(self, context: RequestContext, name: str, now: int) -> None:
        self.name, self.own = name, name == context.commit_loop.name
        self.doubt: str | None = None
        self.skew_ms, self.refs = 0, dict[str, int]()
        self._now, self._cleared_at, self._until = now, 0, NEVER
        self._settings, self._pools = context.commit_loop.settings, None
        if self.own:
            self.view, self.user, self.order = (
                context.commit_loop.view,
                context.caller.user,
                context.process.fingerprint.hex(),
            )
        else:
            contact = context.leader.peers.named(name)
            (self.view, self.refs, self._cleared_at), self.user = contact.copy.model(now + _LEAD_MS), US
            self._until = contact.copy.spec.until
            self.order, self.doubt = contact.connection.remote.ticket.fingerprint.hex(), contact.copy.doubt
            self.skew_ms = contact.connection.skew_ms
            self._pools = contact.copy.spec.pools
            self._settings = Settings(
                policy=Policy(pools=self._pools.total if self._pools else ()),
                default_mem_bytes=contact.copy.spec.default_mem_bytes,
            )
        self.planner = self.view.planner(now + _LEAD_MS)

    def shape(self, shape: Shape) -> Shape:
        """Returns the shape as this candidate site will interpret it, with that site's defaults."""
        if self.own or not shape.needs_worker:
            return shape
        return replace(validate.shape(written(shape), US, self._settings), user=None)

    def alone(self, needs: Needs) -> Shape | None:
        """Returns the shape of a booking with no worker, if the needs are all of this site's resources."""
        return site_resources.alone(needs, self.user, self._settings)

    def wish(self, shape: Shape, start: int, length_ms: int, number: int = 0) -> Claim:
        return Claim(
            number,
            Kind.BOOKING,
            self.user,
            shape,
            ClaimState.CONFIRMED,
            0,
            start=start,
            end=start + length_ms,
        )

    def check(self, wanted: Claim) -> None:
        """Refuses a booking that could never fit at this site."""
        if self.doubt:
            return
        if not self.own:
            self._check_lent(wanted.shape)
        if self._has_place_for(wanted):
            with error_context(f"at {self.name}"):
                self.view.check_booking_needs(wanted)

    def _has_place_for(self, wanted: Claim) -> bool:
        return self.own or bool(self.view.workers) or not wanted.shape.needs_worker

    def _check_lent(self, shape: Shape) -> None:
        lent = dict(self._pools.lent if self._pools else ())
        for name, needed in shape.amounts:
            if needed > lent.get(name, needed):
                raise InvalidError(f"{self.name} lends this site only {describe(name, lent[name])}")
            if is_named(name) and name not in self.view.total:
                raise InvalidError(
                    f"{self.name} lends this site no {name}",
                    "its admin can lend a resource of the whole site by adding --resource to the terms"
                    if self._pools
                    else f"{self.name} runs a version of dibs that can lend only what a worker has",
                )

    def find(self, wanted: Claim, asap: bool) -> SlotSearch:
        if self.doubt:
            return SlotSearch(cause=f"{self.doubt}, so its capacity is unknown", unknown=True)
        if not self._has_place_for(wanted):
            return SlotSearch(cause=f"{self.name} lends this site no worker")
        answer = self.planner.find(wanted, asap)
        if not answer.booking and wanted.start <= self._now < (start := self._cleared_at):
            answer = self.planner.find(
                replace(wanted, start=start, end=start + wanted.end - wanted.start), asap
            )
        if answer.booking and answer.booking.end > self._until:
            answer = SlotSearch(
                cause=f"it would outlast this site's token, which ends at {rfc3339(self._until)}"
            )
        if answer.booking is None:
            held = answer.obstacle(self.view.name_holders) if self.own else "taken"
            answer.cause = f"at {self.name}, " + (
                answer.cause or f"the capacity is {held}" + ", with no end" * (asap and not answer.earmarked)
            )
            answer.in_the_way = answer.in_the_way if self.own else []
        return answer


async def draft(
    context: RequestContext, spec: BookingSpec, steps: Mapping[str, ValidatedJob]
) -> "MultiSitePlan":
    """Plans a new multi-site booking, and lets other requests be served meanwhile."""
    make_plan = partial(MultiSitePlan, context, spec)
    return await paced_planning.in_turns(context.commit_loop, make_plan, lambda plan: plan.new(spec, steps))


class MultiSitePlan:
    """Plans a multi-site booking from the peers' calendars as they are, so refresh those just before."""

    def __init__(self, context: RequestContext, when: When) -> None:
        self._context = context
        self._when = when
        self._now = max(context.commit_loop.now, clock.now())
        self._times = Times(when, self._now)
        self._candidates: dict[str, CandidateSite] = {}
        self._refusals: list[SlotSearch] = []
        self._notes: list[str] = []
        self._priority = 0
        self._group: str | None = None
        self._workflow = False
        self.found: list[tuple[CandidateSite, Claim]] = []
        self.steps: Mapping[str, ValidatedJob] = {}
        """The steps of a workflow as they are to be submitted, without what is held across them."""
        if when.preempt:
            raise InvalidError("--preempt cannot go with a peer, since displacing could not be undone")

    def _candidate(self, name: str) -> CandidateSite:
        if name not in self._candidates:
            self._candidates[name] = CandidateSite(self._context, name, self._now)
        return self._candidates[name]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets the sites change during a `Search`. Each site checks its slots again as it holds them."""
        with ExitStack() as stack:
            for candidate in self._candidates.values():
                stack.enter_context(candidate.planner.suspended())
            yield

    def new(self, spec: BookingSpec, validated_jobs: Mapping[str, ValidatedJob]) -> Search:
        commit_loop, caller = self._context.commit_loop, self._context.caller
        if spec.cron or spec.downtime is not None:
            raise InvalidError("neither --cron nor --downtime can go with a peer")
        validate.check_label(spec.name)
        self._priority, start = validate.parse_priority(spec.priority), self._times.start()
        self._group = commit_loop.view.choose_group(caller.user, spec.group)
        commit_loop.view.check_priority(caller.user, self._group, self._priority, caller.admin)
        if validated_jobs:
            yield from self._plan_workflow(spec, validated_jobs, start)
            return
        requested, length_ms = [], self._times.length(spec, start)
        for candidate in map(self._candidate, dict.fromkeys(spec.site)):
            shape = candidate.alone(spec.needs) or candidate.shape(
                validate.shape(spec.needs, caller.user, commit_loop.settings, inside=not candidate.own)
            )
            candidate.check(wanted := replace(candidate.wish(shape, start, length_ms), name=spec.name))
            if spec.share:
                find = partial(candidate.find, asap=spec.asap)
                wanted, notes = with_share(wanted, spec.needs, candidate.view.workers, find)
                self._notes += [f"at {candidate.name}, {note}" for note in notes]
            if not (candidate.own or shape.needs_worker):
                self._notes.append(
                    f"the booking has no worker at {candidate.name}, so it takes no jobs; "
                    "to run jobs in it, book it with --cpu as well"
                )
            requested.append((candidate, wanted))
        self._find_common_start(requested)

    def move(self, multi_site: MultiSiteBooking) -> "MultiSitePlan":
        commit_loop, requested = self._context.commit_loop, []
        for part in multi_site.live:
            claim, candidate = (
                commit_loop.view.claims[part.claim or 0],
                self._candidate(part.site or commit_loop.name),
            )
            number = claim.id if candidate.own else candidate.refs.get(part.ref, 0)
            shape, start = candidate.shape(settled(claim.shape, claim.grant)), self._times.moved(claim)
            requested.append((candidate, candidate.wish(shape, start, claim.end - claim.start, number)))
        self._find_common_start(requested)
        return self

    def _find_common_start(self, requested: list[tuple[CandidateSite, Claim]]) -> None:
        """Finds a start that suits every site.

        Each site is asked for its earliest start from the latest start that any site has named, until all
        agree.
        """
        start = requested[0][1].start
        while True:
            answers = [
                candidate.find(
                    replace(wanted, start=start, end=start + wanted.end - wanted.start), self._when.asap
                )
                for candidate, wanted in requested
            ]
            self._refusals = [answer for answer in answers if answer.booking is None]
            if self._refusals:
                return
            bookings = [answer.booking for answer in answers if answer.booking]
            if (latest := max(booking.start for booking in bookings)) == start:
                self.found = [
                    (candidate, booking) for (candidate, _), booking in zip(requested, bookings, strict=True)
                ]
                return
            start = latest

    def _plan_workflow(self, spec: BookingSpec, steps: Mapping[str, ValidatedJob], start: int) -> Search:
        """Plans the steps, and then what is held across them, in the same way as `Plan` does for one site."""
        holds = bool(spec.needs.resource) and spec.needs == Needs(resource=spec.needs.resource)
        workflow_slots.check_spec(spec, holds)
        if len(steps) > (most := limits.PARTS - holds):
            raise InvalidError(f"a workflow across sites may have {most:,} steps")
        self._workflow, self.steps = True, steps
        if not holds:
            yield from self._plan_steps(spec, start, {})
            return
        asked = parse_shape(spec.needs, Shape(()))
        self.steps, users = site_resources.share_among_steps(asked, steps)
        site, *others = {name for step in users for name in choices(self._context, spec, steps[step])}
        if others:
            raise InvalidError(
                "the steps that share a resource must be at one site", "give each the same site"
            )
        holder = self._candidate(site)
        holder.check(wanted := replace(holder.wish(asked, start, 1), name=spec.name))
        workflow_slots.check_spec(spec, bool(holder.doubt or holder.alone(spec.needs)))
        may_wait, free_from = spec.asap or next(iter(steps)) not in users, start
        for tries_left in reversed(range(site_resources.MOST_REPLANS)):
            yield from self._plan_steps(spec, start, dict.fromkeys(users, free_from))
            if self._refusals:
                return
            hold = site_resources.spanning(wanted, [one for _, one in self.found if one.name in users])
            if not (found := (answer := holder.find(hold, may_wait and tries_left > 0)).booking):
                self._refusals = [replace(answer, cause=f"{hold.name}: {answer.cause}")]
                return
            if (free_from := found.start) == hold.start:
                self.found.append((holder, found))
                return

    def _plan_steps(self, spec: BookingSpec, start: int, not_before: Mapping[str, int]) -> Search:
        """Plans each step in the slot that ends first at any of its sites, after its dependencies."""
        self.found, ends = [], dict[str, int]()
        try:
            for step, validated in self.steps.items():
                workflow_slots.check_step(step, validated, ends)
                after = max([not_before.get(step, start), *(ends[name] for _, name in validated.after)])
                candidates = list(map(self._candidate, choices(self._context, spec, validated)))
                answers = self._slots(step, validated, candidates, after, spec.asap or bool(ends))
                if not (
                    found := [(candidate, answer.booking) for candidate, answer in answers if answer.booking]
                ):
                    self._refusals = [replace(one, cause=f"step {step}: {one.cause}") for _, one in answers]
                    return
                candidate, booking = min(found, key=lambda pair: pair[1].end)
                candidate.planner.add(booking)
                self.found.append((candidate, booking))
                ends[step] = booking.end
                yield
        finally:
            for candidate in self._candidates.values():
                candidate.planner.clear()

    def _slots(
        self, step: str, validated: ValidatedJob, candidates: list[CandidateSite], after: int, asap: bool
    ) -> list[tuple[CandidateSite, SlotSearch]]:
        answers, errors, number = [], [], self._context.commit_loop.store.next_id() + len(self.found)
        for candidate in candidates:
            shape, length_ms = workflow_slots.size(
                step, validated, candidate.shape(validated.scheduling.shape), candidate.view, candidate.user
            )
            wanted = replace(candidate.wish(shape, after, length_ms, number), name=step)
            try:
                with error_context(f"step {quote_short(step)}"):
                    candidate.check(wanted)
            except InvalidError as error:
                errors.append(error)
            else:
                answers.append((candidate, candidate.find(wanted, asap)))
        if not answers:
            raise errors[0]
        return answers

    def availability(self) -> Availability:
        warnings = [
            f"the clock of {candidate.name} is {format_duration(abs(candidate.skew_ms))} off this site's"
            for candidate in self._candidates.values()
            if abs(candidate.skew_ms) > _SKEW_MS
        ]
        if self._refusals:
            return Availability(
                available=None if any(answer.unknown for answer in self._refusals) else False,
                blocked_by=[
                    str(holder) for answer in self._refusals for holder in answer.in_the_way if holder
                ],
                warnings=[answer.cause or "" for answer in self._refusals] + warnings,
                hint=refusal_hint(max(self._refusals, key=lambda one: one.over_limit), not self._when.asap),
                holders=[
                    one for answer in self._refusals for one in holders(self._context.commit_loop, answer)
                ],
            )
        found = [
            Slot(
                one.name,
                rfc3339(one.start),
                rfc3339(one.end),
                _worker(candidate, one),
                candidate.name,
                device_ids(one.grant),
                amounts_to_json(one.grant),
            )
            for candidate, one in self.found
        ]
        return Availability(
            available=True,
            start=rfc3339(min(booking.start for _, booking in self.found)),
            end=rfc3339(max(booking.end for _, booking in self.found)),
            workers=list(dict.fromkeys(slot.worker for slot in found)),
            warnings=[f"{one.doubt}, so it was left out" for one in self._candidates.values() if one.doubt]
            + warnings
            + self._notes,
            slots=found,
        )

    def requests(self) -> list[BookingRequest]:
        return [BookingRequest(booking.shape, booking.start, booking.end) for _, booking in self.found]

    def multi_site_booking(self) -> MultiSiteBooking:
        multi_site_id, parts = secrets.token_hex(12), []
        positions = {booking.id: number for number, (_, booking) in enumerate(self.found)}
        for number, ((candidate, booking), wanted) in enumerate(
            zip(self.found, self.requests(), strict=True)
        ):
            site = None if candidate.own else candidate.name
            parts.append(
                SiteBooking(f"{multi_site_id}.{number}", site, candidate.order, wanted, booking.name)
            )
            parts[-1].held_for = tuple(positions[step] for step in booking.held_for)
        return MultiSiteBooking(
            multi_site_id,
            self._context.caller.user,
            parts,
            self._now,
            self._priority,
            self._workflow,
            group=self._group,
        )


def _worker(candidate: CandidateSite, booking: Claim) -> str:
    return booking.worker or "" if candidate.own else f"{candidate.name}/{booking.worker}"
