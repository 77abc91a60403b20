"""Servers and workers: the production logic, around fake processes."""

from contextlib import suppress
from copy import copy

import dibs
from dibs.model.errors import StoreError
from dibs.model.protocol.packets import Lead
from dibs.model.protocol.worker_messages import (
    Discard,
    Hello,
    Limit,
    Recall,
    Result,
    SetPaused,
    Start,
    StopAttempt,
    UnknownAttempts,
)
from dibs.model.records import Outcome, WorkerInfo
from dibs.model.resources import Device
from dibs.model.states import Reason
from dibs.server.engine.commit_loop import CommitLoop
from dibs.store.store import Store
from dibs.worker.connection.session import WorkerSession
from dibs.worker.process.state import WorkerStateMachine
from tests.simulation.keepers import Keeper
from tests.simulation.pauses import PausedProcess
from tests.simulation.world import START


class Server:
    """One term of one process. While it is frozen, what is meant for it waits."""

    built_in = None

    def __init__(self, world, disk, settings):
        self._world, self.transmit = world, world.to_worker
        self._frozen = None
        self.site = None
        try:
            self.site = CommitLoop("lab", Store(disk), settings, self, self, self.crash)
        except StoreError:
            return
        self.site.outages.note_link(0)
        world.servers.append(self)
        for name in world.hosts:
            world.to_worker(name, Lead(self.site.store.epoch, []))
        self._echo()

    def now(self):
        return START + self._world.now + self._world.stepped_ms

    def steady(self):
        return self._world.now

    def later(self, delay_ms, callback):
        return self._world.later(delay_ms, lambda: self.do(callback))

    def do(self, callback):
        if self._frozen is not None:
            self._frozen.append(callback)
        elif self in self._world.servers:
            callback()

    def _echo(self):
        if not self._world.link_down:
            self.site.outages.note_link(self._world.now)
        self.later(self.site.outages.pulse_ms, self._echo)

    def receive(self, worker, packet):
        self.do(lambda: self.site.receive(worker, packet))

    def reload(self, settings):
        """Does what `CommitLoop.reconfigure` does, which needs a real event loop."""

        def switch(error):
            with suppress(StoreError):
                error or self.site.use_settings(settings)

        self.do(lambda: self.site.post(lambda: None, switch))

    def freeze(self, duration_ms):
        def thaw():
            waiting, self._frozen = self._frozen, None
            for callback in waiting:
                self.do(callback)

        if self._frozen is None:
            self._frozen = []
            self._world.later(duration_ms, thaw)

    def crash(self):
        if self in self._world.servers:
            self._world.servers.remove(self)


class Host:
    """A machine. Its processes and journal outlive its worker, and nothing outlives a reboot."""

    ignores_term = False

    def __init__(self, world, name, checkers):
        self._world, self.checkers, self.name = world, checkers, name
        self.total = (("cpu", world.rng.choice([1000, 2000, 4000])),)
        self.devices = (Device("0"),) * world.rng.randint(0, 1)
        self.processes, self._journal = {}, {}
        self.pauses, self._ends = {}, {}
        self.on_pause_step = lambda: None
        self._preparing, self.prepared, self.steps, self._awaiting_step = {}, set(), {}, set()
        self.keepers = []
        self._skew_ms, self._boots = world.rng.randint(-(10**10), 10**10), 0
        self._agent = self._uplink = None
        self._cancel_timer = lambda: None
        world.hosts[name] = self

    def clock(self):
        return START + self._world.now + self._skew_ms

    def start_worker(self):
        if self._agent:
            return
        self._agent = agent = WorkerStateMachine(
            (*self.total, *((one.resource, one.units) for one in self.devices))
        )
        for key, (start, started_at, _) in self.processes.items():
            agent.adopt(key, started_at, start.grant)
        known = [pause for key, pause in self.pauses.items() if key in self.processes]
        for pause in known:
            agent.adopt_pause(pause.order)
        for pause in known:
            if pause.answer:
                agent.pause_settled(copy(pause.answer))
        for result in self._journal.values():
            agent.ended(result, self.clock())
        machine = WorkerInfo(
            self.name, self.total, self.devices, f"boot {self._boots}", pauses=True, pauses_gpus=True
        )
        self._uplink = WorkerSession(
            self._world.rng.getrandbits(62),
            lambda: Hello(machine, 1, agent.full_report(self.clock()), version=dibs.__version__),
            agent.disconnected,
        )
        self._uplink.incarnation = machine.incarnation
        self.speak()

    def kill_worker(self):
        for key in [*self._preparing, *self.prepared, *self._awaiting_step]:
            self._forget(key)
        while self.keepers:
            self.keepers.pop().worker_died()
        self._agent = self._uplink = None

    def reboot(self):
        self.kill_worker()
        for key, (_, _, cancel) in self.processes.items():
            cancel()
            self.checkers.process_ended(key, None)
        self.processes, self._journal, self._boots = {}, {}, self._boots + 1

    def kill_keeper(self):
        if self.processes:
            self._end_in(self._world.rng.choice(sorted(self.processes)), 0, Reason.LOST)

    def receive(self, packet):
        if self._agent:
            for order in self._uplink.receive(packet, self._world.now):
                if not isinstance(order, UnknownAttempts):
                    self._obey(self._agent.apply(order, self.clock()))
            self.speak()

    def speak(self):
        if not self._agent:
            return
        world = self._world
        self._agent.tick(self.clock())
        self._obey(self._agent.due_resumes())
        if self._uplink.session and (news := self._agent.take_report(self.clock())):
            self.checkers.reported(self.name, news)
            self._uplink.send([news], world.now)
        for packet in self._uplink.take_packets(world.now):
            world.to_servers(self.name, packet)
        if world.rng.random() < 0.05 and not self.keepers:
            self._journal = {
                key: result for key, result in self._journal.items() if key in self._agent.results
            }
        self._cancel_timer()
        self._cancel_timer = world.later(max(1, self._uplink.next_due - world.now), self.speak)

    def _obey(self, orders):
        for order in orders:
            if isinstance(order, Start) and order.prepare_only:
                self._prepare(order)
            elif isinstance(order, Start):
                self.spawn(order)
            elif isinstance(order, SetPaused):
                if order.key in self.processes:
                    self.pauses.setdefault(order.key, PausedProcess(self._world, self, order.key)).obey(order)
            elif isinstance(order, Recall) or any(keeper.has(order.key) for keeper in self.keepers):
                for keeper in self.keepers:
                    keeper.send(order)
            elif isinstance(order, Discard):
                self._forget(order.key)
            elif isinstance(order, StopAttempt) and order.key in self.steps:
                self._stop_step(order)
            elif isinstance(order, StopAttempt) and order.key not in self.processes:
                self._forget(order.key)
                self._agent.gave_up(order.key)
            elif isinstance(order, StopAttempt):
                self.stop(order)
            else:
                assert isinstance(order, Limit)

    def spawn(self, start):
        self.checkers.process_starting(self, start)
        self._forget(start.key)
        self.processes[start.key] = start, self.clock(), lambda: None
        run_ms, failing = int(start.argv[1]), self._world.rng.random() < 0.1
        if self._world.rng.random() < 0.005:  # One that holds up a window.
            run_ms += self._world.rng.choice([200, 2000])
        if start.limit_ms and run_ms > start.limit_ms:
            self._end_in(start.key, start.limit_ms + start.grace_ms * self.ignores_term, Reason.TIMEOUT)
        else:
            self._end_in(start.key, run_ms, Reason.EXIT if failing else None)

    def stop(self, order):
        grace_ms = self.processes[order.key][0].grace_ms if order.grace_ms is None else order.grace_ms
        took_ms = grace_ms if self.ignores_term else self._world.rng.randint(0, grace_ms)
        self._world.later(took_ms, lambda: self._end(order.key, Reason.CANCELLED))

    def freeze(self, key):
        """Keeps a process from reaching its end. Returns the function that lets it carry on."""
        self.processes[key][2]()
        due, reason = self._ends[key]
        left_ms = max(0, due - self._world.now)
        return lambda: self._end_in(key, left_ms, reason)

    def pause_settled(self, answer):
        if self._agent:
            self._obey(self._agent.pause_settled(copy(answer)))
            self.speak()

    def held(self, key):
        grant = self.processes[key][0].grant
        return self.pauses[key].held(grant) if key in self.pauses else grant

    def ran_ms(self, key):
        stopped_ms = self.pauses[key].stopped_ms() if key in self.pauses else 0
        return self.clock() - (self.processes | self.steps)[key][1] - stopped_ms

    def _stop_step(self, order):
        def gone():
            self._forget(order.key)
            self._agent.gave_up(order.key)
            self.speak()

        start, started_at, _ = self.steps[order.key]
        grace_ms = start.grace_ms if order.grace_ms is None else order.grace_ms
        left_ms = started_at + start.limit_ms + start.grace_ms - self.clock() if start.limit_ms else grace_ms
        self._preparing[order.key]()
        self._preparing[order.key] = self._world.later(
            max(0, min(grace_ms, left_ms)) * self.ignores_term, gone
        )

    def _prepare(self, start):
        """A prepare step with needs of its own takes as many milliseconds as its command says."""
        key, took_ms, overran = start.key, self._world.rng.choice([1, 300, 8000]), False
        if start.runs_step:
            self._awaiting_step.discard(key)
            self.prepared.discard(key)
            self.checkers.taking_capacity(self, start.grant)
            self.steps[key] = start, self.clock(), None
            took_ms = int(start.files.prepare) if start.files.prepare.isdigit() else took_ms
            if overran := bool(start.limit_ms and took_ms > start.limit_ms):
                took_ms = start.limit_ms + start.grace_ms * self.ignores_term

        def done():
            del self._preparing[key]
            self.steps.pop(key, None)
            if self._world.rng.random() < 0.1 or overran:
                self._forget(key)
                result = Result(key, self.clock(), Outcome(self.clock(), Reason.PREPARE))
                self._obey(self._agent.ended(result, self.clock()))
            else:
                (self._awaiting_step if start.defers_step else self.prepared).add(key)
                self._agent.prepared(key)
            self.speak()

        self._preparing[key] = self._world.later(took_ms, done)

    def _forget(self, key):
        self._preparing.pop(key, lambda: None)()
        self.prepared.discard(key)
        self._awaiting_step.discard(key)
        self.steps.pop(key, None)
        if self._agent:
            self._agent.left_preparer(key)

    def is_idle(self):
        return not (self.processes or self.keepers or self._preparing or self.prepared or self._awaiting_step)

    def _end_in(self, key, delay_ms, reason):
        start, started_at, cancel = self.processes[key]
        cancel()
        self._ends[key] = self._world.now + delay_ms, reason
        self.processes[key] = start, started_at, self._world.later(delay_ms, lambda: self._end(key, reason))

    def _end(self, key, reason):
        if key not in self.processes:
            return
        _, started_at, cancel = self.processes.pop(key)
        cancel()
        self.checkers.process_ended(key, reason)
        outcome = Outcome(self.clock(), reason)
        result = self._journal[key] = Result(key, started_at, outcome, ran_ms=self.clock() - started_at)
        if keeper := next((keeper for keeper in self.keepers if keeper.running == key), None):
            keeper.ended(result)
        elif self._agent:
            self.replace(result)
            self.speak()

    def replace(self, result):
        for start in self._agent.ended(result, self.clock()):
            self.spawn(start)
            self.keepers.append(keeper := Keeper(self._world, self, self._agent, start))
            keeper.supply(result)
