import pytest

from dibs.model.errors import InvalidError
from dibs.model.text import cron
from dibs.model.text.timestamps import next_firing


@pytest.mark.parametrize(
    ("written", "standard"),
    [
        ("0 9 * * mon-sun", "0 9 * * 1,2,3,4,5,6,0"),
        ("0 9 * * Friday-Monday", "0 9 * * 5,6,0,1"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * sun-sat", "0 9 * * 0-6"),
        ("0 22-6/4 1 nov-feb ?", "0 22,2,6 1 11,12,1,2 *"),
        ("0, 30\t9 LW July *", "0,30 9 lw 7 *"),
    ],
)
def test_other_spellings_are_written_out(written, standard):
    assert cron.standard_form(written) == standard
    assert next_firing(written, "UTC", 0) > 0


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("30 2 * * * *", "the first is the second"),
        ("*/45 * * * *", "one gap is only 15 minutes"),
        ("0 */5 * * *", "one gap is only 4 hours"),
        ("0 9 13 * fri", "both on its days of the month and on its weekdays"),
    ],
)
def test_what_may_surprise_gets_a_note(written, words):
    [note] = cron.check(written)
    assert words in note


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("0 */25 * * *", "every 25 hours"),
        ("0 0 */45 * *", "every 45 days"),
        ("0 2 * * ? 2027", "'2027' follows its 5 fields"),
        ("0 0 12 ? * 2", "Quartz"),
        ("0 2 * *", "it has 4 fields"),
        ("@every 5m", "the nicknames are"),
        ("CRON_TZ=UTC 0 2 * * *", "begins with a time zone"),
        ("0 9 * * monkey", "bad day-of-week"),
        ("0 9 * * 9-1", "bad day-of-week"),
        ("*/0 * * * *", "bad minute"),
    ],
)
def test_a_refusal_names_the_true_cause(written, words):
    with pytest.raises(InvalidError, match=words):
        cron.check(written)
        next_firing(written, "UTC", 0)


def test_a_stored_job_keeps_a_schedule_that_is_now_refused():
    assert next_firing("*/90 * * * *", "UTC", 0) == 3_600_000
