"""The worker's state machine starts, returns and reports tasks as the server expects."""

import pytest
from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Ack, Files, Recall, Result, Start, StopAttempt
from dibs.model.records import Outcome
from dibs.worker.process.state import WorkerStateMachine


def start(position, window_ms=None, cpu=1000):
    return Start((1, position, 1), (("cpu", cpu),), ["true"], "/", b"{}", {}, 0, 0, window_ms=window_ms)


def result(position):
    return Result((1, position, 1), 0, Outcome(1))


def with_window():
    agent = WorkerStateMachine()
    for order in (start(0), start(1, 1000), start(2, 1000)):
        agent.apply(order, now=0)
    return agent


def test_a_windowed_task_replaces_a_finished_one_in_the_same_report():
    agent = with_window()
    assert agent.ended(result(0), now=5) == [start(1, 1000)]
    report = agent.take_report(5)
    assert (report.results, report.started) == ([result(0)], [((1, 1, 1), 5)])


def test_a_windowed_task_never_replaces_one_of_another_size():
    agent = with_window()
    agent.apply(start(9, cpu=500), now=0)
    assert agent.ended(result(9), now=5) == []


def test_a_windowed_task_is_returned_when_stopped_recalled_or_late():
    for give_back, returned in (
        (lambda agent: agent.apply(StopAttempt((1, 2, 1)), 0), [2]),
        (lambda agent: agent.apply(Recall(), 0), [1, 2]),
        (lambda agent: agent.ended(result(0), 1001), [1, 2]),
    ):
        agent = with_window()
        assert give_back(agent) == []
        assert [key[1] for key in agent.take_report(0).returned] == returned


def test_a_result_is_kept_until_it_is_acknowledged_and_a_repeated_start_is_ignored():
    agent = WorkerStateMachine()
    assert [agent.apply(start(0), 0), agent.apply(start(0), 0)] == [[start(0)], []]
    agent.ended(result(0), 1)
    agent.take_report(1)
    agent.disconnected()
    assert agent.apply(start(0), 2) == [] and agent.full_report(2).results == [result(0)]
    agent.apply(Ack([(1, 0, 1)]), 3)
    assert agent.full_report(3).results == []


def with_lineup():
    agent = WorkerStateMachine()
    for order in (start(0), *(start(position, 1000) for position in (1, 2, 3))):
        agent.apply(order, now=0)
    assert agent.take_for_prefetch(start(0), most=2, now=0) == (100, [start(1, 1000), start(2, 1000)])
    return agent


def test_a_dropped_prefetch_queue_is_first_in_the_window_again():
    agent = with_lineup()
    assert agent.ended(result(0), 5, successor=(1, 1, 1)) == []
    agent.dropped([(1, 2, 1)], 101)
    assert agent.ended(result(1), 200) == [start(2, 1000)]
    assert agent.take_report(200).started == [((1, 1, 1), 1), ((1, 2, 1), 200)]


def test_what_is_in_a_prefetch_queue_is_returned_only_once_its_keeper_has_dropped_it():
    agent = with_lineup()
    assert agent.apply(Recall(), 1) == [Recall()]
    assert agent.take_report(1).returned == [(1, 3, 1)]
    assert agent.full_report(1).lined_up == [(1, 1, 1), (1, 2, 1)]
    agent.dropped([(1, 1, 1), (1, 2, 1)], 2)
    assert agent.take_report(2).returned == [(1, 1, 1), (1, 2, 1)]


@pytest.mark.parametrize(
    "unlike", [{"user": "bob"}, {"admin": True}, {"files": Files()}, {"terminal": (1, 1)}, {"workspace": 1}]
)
def test_a_prefetch_queue_ends_at_a_task_that_is_launched_in_another_way(unlike):
    agent = WorkerStateMachine()
    for order in (start(0), start(1, 1000), replace(start(2, 1000), **unlike), start(3, 1000)):
        agent.apply(order, now=0)
    assert agent.take_for_prefetch(start(0), most=9, now=950) == (1000, [start(1, 1000)])
