"""The worker's state machine starts, returns and reports tasks as the server expects."""

import pytest
from msgspec.structs import replace

from dibs.model.protocol.worker_messages import (
    Ack,
    Files,
    FunctionCall,
    PauseState,
    Pickled,
    Recall,
    Result,
    SetPaused,
    Start,
    StopAttempt,
)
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


def test_a_window_that_comes_while_nothing_runs_waits_for_the_next_task():
    agent = WorkerStateMachine()
    assert agent.apply(start(1, 1000), now=0) == [] and not agent.has_report
    agent.apply(start(0), now=1)
    assert agent.ended(Result((1, 0, 1), 1, Outcome(2)), now=2) == [start(1, 1000)]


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


KEY = (1, 0, 1)


def paused_on_a_gpu():
    agent = WorkerStateMachine((("cpu", 1000), ("mem", 100), ("gpu:0", 50)))
    agent.apply(replace(start(0), grant=(("cpu", 1000), ("mem", 10), ("gpu:0", 50))), now=0)
    assert agent.apply(order := SetPaused(KEY, 1, True, spare_bytes=50), now=0) == [order]
    assert agent.free() == {"cpu": 0, "mem": 90, "gpu:0": 0}
    agent.pause_settled(PauseState(KEY, 1, True, gpu_bytes=30))
    return agent


def test_a_paused_attempt_keeps_only_its_memory_and_that_of_its_gpu_until_it_has_resumed():
    agent = paused_on_a_gpu()
    assert agent.free() == {"cpu": 1000, "mem": 60, "gpu:0": 50}
    assert agent.apply(order := SetPaused(KEY, 2, False), now=0) == [order]
    assert agent.free() == {"cpu": 0, "mem": 60, "gpu:0": 0}
    agent.pause_settled(PauseState(KEY, 2, False))
    assert agent.free() == {"cpu": 0, "mem": 90, "gpu:0": 0}
    assert [(one.number, one.paused) for one in agent.take_report(0).pauses] == [(1, True), (2, False)]


def test_a_resume_that_would_overfill_the_machine_waits():
    agent = paused_on_a_gpu()
    agent.apply(start(1), now=0)
    assert agent.apply(order := SetPaused(KEY, 2, False), now=0) == []
    assert agent.ended(result(1), now=5) == [order]


def test_a_repeated_pause_is_answered_again_and_the_answer_to_an_outdated_one_frees_nothing():
    agent = paused_on_a_gpu()
    answers = agent.take_report(0).pauses
    assert agent.apply(SetPaused(KEY, 1, True), now=0) == []
    assert agent.take_report(0).pauses == agent.full_report(0).pauses == answers
    agent.apply(SetPaused(KEY, 2, False), now=0)
    agent.pause_settled(answers[0])
    assert (agent.free()["cpu"], agent.has_report) == (0, False)


def test_a_windowed_task_never_replaces_a_paused_one_whose_cpu_may_be_lent():
    agent = with_window()
    agent.apply(SetPaused(KEY, 1, True), now=0)
    agent.pause_settled(PauseState(KEY, 1, True))
    assert agent.ended(result(0), now=5) == []


@pytest.mark.parametrize("unlike", [{"call": None}, {"cwd": "/elsewhere"}, {"environment": b'{"A": "1"}'}])
def test_calls_share_a_prefetch_queue_only_if_they_could_share_an_interpreter(unlike):
    def call(position, window_ms=None):
        arguments = Pickled(bytes([position]))
        return replace(
            start(position, window_ms), call=FunctionCall("e", "", [], Pickled(), arguments, False)
        )

    agent = WorkerStateMachine()
    for order in (call(0), call(1, 1000), replace(call(2, 1000), **unlike), call(3, 1000)):
        agent.apply(order, now=0)
    assert agent.take_for_prefetch(call(0), most=9, now=950) == (1000, [call(1, 1000)])
