"""The rules that keep the messages of `dibs notify` few."""

from dibs.model.subscriptions import Digest, NotificationKind, Subscriber, Topic, UserDestination
from dibs.model.text.units import HOUR, MINUTE, SECOND


def message_times(events, destination=None, kind=NotificationKind.JOB_SUCCEEDED):
    """When messages go, if something happens at each of these times and every try succeeds."""
    destination, times = destination or UserDestination("ada@lab.test"), []
    for now in [*events, None]:
        if (due_at := destination.due_at) is not None and (now is None or due_at <= now):
            destination.begin_sending(due_at)
            destination.sending = None
            times.append(due_at)
        if now is not None:
            destination.collecting = destination.collecting or Digest("", now, counts={kind: 1})
    return times


def test_500_jobs_in_a_minute_make_four_messages():
    assert len(message_times(range(0, MINUTE, MINUTE // 500))) == 4


def test_a_steady_stream_makes_at_most_five_messages_an_hour_after_the_first():
    for every_ms in (SECOND, MINUTE, 4 * MINUTE, 7 * MINUTE):
        times = message_times(range(0, 9 * HOUR, every_ms))
        assert len([at for at in times if at < HOUR]) <= 8
        assert len([at for at in times if HOUR <= at < 9 * HOUR]) <= 5 * 8


def test_jobs_that_end_far_apart_are_each_reported_at_once():
    events = range(0, 9 * HOUR, 20 * MINUTE)
    assert message_times(events) == [at + 2 * SECOND for at in events]


def test_news_of_a_booking_waits_a_minute_at_most():
    destination = UserDestination("ada@lab.test")
    last = message_times(range(0, HOUR, SECOND), destination)[-1]
    assert message_times([last + 1], destination, NotificationKind.BOOKING_OPENING) == [last + MINUTE]


def test_ended_includes_failed_and_every_topic_includes_idle_gpus():
    def wanted(topic):
        return set(filter(Subscriber(topics=(topic,)).wants, NotificationKind))

    assert wanted(Topic.FAILED) == {"job.failed", "cron.failed", "gpu.idle"}
    assert wanted(Topic.ENDED) == wanted(Topic.FAILED) | {"job.succeeded", "job.cancelled"}
    assert wanted(Topic.BOOKING) == set(NotificationKind) - wanted(Topic.ENDED) - {"job.started"} | {
        "gpu.idle"
    }
