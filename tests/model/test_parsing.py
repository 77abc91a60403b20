import os
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import InvalidError
from dibs.model.jobs import placeholders
from dibs.model.jobs.ids import Indices, abbreviate, parse_array, parse_id
from dibs.model.resources import Needs, parse_shape, shape_from_json, shape_to_json
from dibs.model.text import escaping, units


@pytest.mark.parametrize(
    ("parse", "written", "expected"),
    [
        (units.parse_size, "42MB", 42_000_000),
        (units.parse_size, "42mib", 44_040_192),
        (units.parse_size, "4G", 4 << 30),
        (units.parse_size, " 1.5 GiB ", 3 << 29),
        (units.parse_thousandths, "100m", 100),
        (units.parse_thousandths, 0.1 + 0.2, 300),
        (units.parse_thousandths, "0.0001", 1),
        (units.parse_duration, "500ms", 500),
        (units.parse_duration, "1H 30M", 5_400_000),
        (units.parse_duration, "01:30:00", 5_400_000),
        (units.parse_duration, "1-12:00:00", 129_600_000),
        (units.parse_duration, "2 days", 172_800_000),
        (units.parse_duration, "1h, 30m", 5_400_000),
        (units.parse_duration, "1m30", 90_000),
        (units.parse_duration, "1:30 min", 90_000),
        (units.parse_duration, "half an hour", 1_800_000),
        (units.parse_duration, "P1DT2H", 93_600_000),
        (units.parse_duration, "1 000s", 1_000_000),
        (units.parse_duration, "+1h", 3_600_000),
        (units.parse_size, "0,125G", 1 << 27),
        (units.parse_size, "1,024.0M", 1 << 30),
        (units.parse_int, "1,000", 1000),
        (units.parse_int, "10_000", 10_000),
    ],
)
def test_quantities(parse, written, expected):
    assert parse(written) == expected


@pytest.mark.parametrize(
    ("parse", "written"),
    [
        *((units.parse_size, written) for written in (4, "-1G", "1e3G", "G", "1,500G", "9" * 19 + "P")),
        *((units.parse_duration, written) for written in (60, "1:30", "1h75", "1x", "", "00:61:00", "9999w")),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(parse, written):
    with pytest.raises(InvalidError):
        parse(written)


@pytest.mark.parametrize(
    ("parse", "written", "cause"),
    [
        (units.parse_duration, "1 30m", "two numbers in a row"),
        (units.parse_duration, "1, 5h", "two numbers in a row"),
        (units.parse_duration, "1,000s", "thousands or a fraction"),
        (units.parse_duration, "2d30", "last number has no unit"),
        (units.parse_duration, "P1M", "months"),
        (units.parse_duration, "-1h", "negative"),
        (units.parse_duration, "00:61:00", "0..59"),
        (units.parse_duration, "2 fortnights", "no unit 'fortnights'"),
        (units.parse_size, "1 2G", "two numbers in a row"),
        (units.parse_size, "4 gigabits", "no unit 'gigabits'"),
        (units.parse_thousandths, "1 2", "two numbers in a row"),
        (units.parse_int, "1 2", "two numbers in a row"),
        (units.parse_int, "1,5", "not a whole number"),
        (parse_array, "1-10 000", "one number or two"),
        (parse_array, "0-4:2,1-3:2", "between the steps"),
    ],
)
def test_a_refusal_names_the_true_cause(parse, written, cause):
    with pytest.raises(InvalidError, match=cause):
        parse(written)


@given(st.text("0123456789.-:,+ dhmsGiB%e²٣", max_size=12) | st.text(max_size=12))
def test_no_text_breaks_a_parser(written):
    for parse in (units.parse_size, units.parse_duration, units.parse_thousandths, units.parse_int):
        with suppress(InvalidError):
            assert isinstance(parse(written), int)
    for parse in (parse_array, parse_id):
        with suppress(InvalidError):
            assert parse(written)


@given(st.integers(0, 10**11))
def test_a_formatted_duration_reads_back_as_no_longer(duration_ms):
    assert 0.9 * duration_ms <= units.parse_duration(units.format_duration(duration_ms)) <= duration_ms


@given(st.sets(st.integers(0, 60), min_size=1))
def test_indices_and_positions_correspond(chosen):
    indices = Indices(parse_array(abbreviate(sorted(chosen))))
    assert [indices[position] for position in range(len(indices))] == sorted(chosen)
    assert [n for n in range(62) if indices.position(n) is not None] == sorted(chosen)


@pytest.mark.parametrize(
    "needs", [{"cpu": "all"}, {"cpu": "1..3", "gpu": "1..2"}, {"gpu_mem": "1G", "disk": "1G"}]
)
def test_a_shape_survives_the_api(needs):
    shape = parse_shape(Needs(**needs))
    assert shape_from_json(*shape_to_json(shape)) == shape


@given(st.binary().filter(lambda raw: b"\0" not in raw))
def test_any_bytes_survive_packing_and_print_harmlessly(raw):
    packed = escaping.pack(os.fsdecode(raw))
    escaping.check_packed(packed.encode().decode())
    assert os.fsencode(escaping.unpack(packed)) == raw and escaping.printable(packed).isprintable()


def test_only_placeholders_are_filled_and_only_once():
    filled = placeholders.fill("{} {a} {b} {{}} {print $1} ${HOME} {{a}}", {"": "{a}", "a": "x"})
    assert filled == "{a} x {b} {} {print $1} ${HOME} {x}"


@given(st.text(" a'\"\\$`(){};*\n!~", max_size=8), st.sampled_from(["{}", '"{}"', "'{}'", "{a}", "\"\"{}''"]))
def test_the_shell_sees_each_value_as_it_is(value, quoting):
    script = placeholders.fill_script(
        f": \\\" '{{\"}}' \"it's\"; printf '<%s>' {quoting}", {"": value, "a": value}
    )
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"<{value}>"


@pytest.mark.parametrize("value", ["a  b", "it's $(exit 1) `exit 1` \\", "x\nEOF\nexit 1"])
@pytest.mark.parametrize(
    "script",
    [
        "# don't\nprintf '<%s>\\n' {}",
        "cat <<EOF # it's\n<{}>\nEOF",
        "cat <<-'EOF'\n\t<{}>\n\tEOF\n: {}",
        'printf "<%s>\\n" "`printf %s {}`"',
        ": $((1 << 2)) $# '<<EOF' a#b\n( (printf '<%s>\\n' {}) )",
    ],
)
def test_comments_documents_and_backticks_do_not_upset_the_quoting(script, value):
    filled = placeholders.fill_script(script, {"": value})
    assert subprocess.check_output(["sh", "-c", filled], text=True) == f"<{value}>\n"
