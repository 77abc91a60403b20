import shlex
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.integrations.sbatch import constraints, directives, script_body, times, values
from dibs.integrations.sbatch.node_needs import NodeNeeds
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model.errors import InvalidError
from dibs.model.jobs import batch_runtime, ids

SCRIPT = "#!/bin/bash\n#SBATCH -J café --time=5 # note\necho é\n"
NOW = datetime(2030, 6, 15, 13)
LETTERS = {"job-name": "J", "output": "o", "time": "t", "ntasks": "n", "chdir": "D", "comment": None}
TEXT = st.text(st.characters(exclude_characters="\n\0"), min_size=1, max_size=12)


def parsed(header, **variables):
    found = directives.parse(f"#!/bin/sh\n{header}\ntrue\n", variables)
    return {name: directive.value for name, directive in found.items()}


@st.composite
def spelt(draw, name, value):
    escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("'", "\\'")
    word = draw(
        st.sampled_from([f'"{escaped}"', f"'{escaped}'", value if value.isalnum() else f'"{escaped}"'])
    )
    letter = LETTERS[name]
    starts = [f"--{name}=", f"--{name} ", f"--{name}\t", *([f"-{letter}", f"-{letter}  "] if letter else [])]
    return draw(st.sampled_from(starts)) + word


@given(st.lists(st.tuples(st.sampled_from(sorted(LETTERS)), TEXT), max_size=8), st.data())
def test_options_are_read_however_they_are_spelt_and_the_last_wins(options, data):
    between = [" ", "\n#SBATCH ", " # -J 'not this\n\n  # nor this\n##SBATCH -n 9\n#SBATCH\t"]
    header = "#SBATCH "
    for name, value in options:
        header += data.draw(spelt(name, value)) + data.draw(st.sampled_from(between))
    assert parsed(f"{header}\necho\n#SBATCH --hold") == dict(options)


@given(st.text("-=#'\"\\ \t:,%[]?_@*0123456789JNntcaBGkmemgpuafterok", max_size=30))
def test_any_text_is_read_or_refused_and_never_crashes(text):
    readers = (values.count, values.mebibytes, values.minutes, values.array, values.gres, values.licences)
    readers += (
        values.hosts,
        values.warning,
        values.dependencies,
        values.tres_per_task,
        lambda text: constraints.features(text, []),
        lambda text: times.parse(text, NOW),
        lambda text: list(script_body.commands(f"#!/bin/sh\n{text}")),
    )
    for read in (*readers, lambda text: parsed(f"#SBATCH {text}")):
        with suppress(InvalidError):
            assert read(text) != ""


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(1, 7)), min_size=1, max_size=4))
def test_an_array_is_the_set_of_its_parts(parts):
    wanted = sorted({one for first, more, step in parts for one in range(first, first + more + 1, step)})
    array = values.array(",".join(f"{first}-{first + more}:{step}" for first, more, step in parts) + "%3")
    assert [one for part in ids.parse_array(str(array)) for one in range(*part)] == wanted
    assert list(batch_runtime.array_variables(array.ranges).values())[:3] == [
        len(wanted),
        wanted[0],
        wanted[-1],
    ]
    assert array.max_running == 3


def test_variables_win_over_the_script():
    header = "#SBATCH -t 5 --mem=1G --requeue -J kept"
    variables = {"SBATCH_TIMELIMIT": "9", "SBATCH_MEM_PER_CPU": "2G", "SBATCH_NO_REQUEUE": ""}
    found = parsed(header, SBATCH_OVERCOMMIT="0", **variables)
    assert found == {"time": "9", "mem-per-cpu": "2G", "no-requeue": "", "job-name": "kept"}


@pytest.mark.filterwarnings("ignore::UnicodeWarning")
@pytest.mark.parametrize(
    "content",
    [
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r").encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_script_is_the_same_however_it_was_saved(content):
    Path("job.sh").write_bytes(content)
    assert directives.read_script("job.sh") == SCRIPT


@pytest.mark.parametrize(
    ("asked", "fits"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB"),
        ("A100_80gb", "NVIDIA A100-SXM4-80GB"),
        ("v100-32g", "Tesla V100-SXM2-32GB"),
        ("rtx2080ti", "NVIDIA GeForce RTX 2080 Ti"),
        ("a10", "NVIDIA A10"),
        ("l40", "NVIDIA L40"),
    ],
)
def test_a_type_of_gpu_fits_only_its_own_model(asked, fits):
    others = ["NVIDIA RTX A1000", "NVIDIA L40S", "Tesla V100-PCIE-16GB", "NVIDIA GeForce RTX 2080"]
    assert [model for model in (fits, *others) if constraints.is_model(asked, model)] == [fits]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("-n2", {"nodes": None, "cpu": 2}),
        ("--mem=0", {"mem": None}),
        ("--exclusive -c2", {"cpu": "2..65535", "require": []}),
    ],
)
def test_a_script_is_not_sized_by_what_happens_to_be_borrowed(header, expected):
    small = {"name": "cluster-1", "labels": {}, "total": {"cpu": 1, "mem": 2**20}, "allocation": {"id": "1"}}
    request = BatchRequest("job.sh", directives.parse(f"#SBATCH {header}", {}), {})
    options = NodeNeeds(request, [small, small]).options()
    assert {name: options[name] for name in expected} == expected


def test_words_are_those_of_a_shell_in_plain_cases():
    line = """ -J 'a b' --comment="c # d"  -o out.%j"""
    assert directives.split(f"{line} # it's a comment") == shlex.split(line)


def test_the_command_line_wins_over_variables():
    script, typed = "#SBATCH -t 5 -c 2 -J kept", [("time", "7"), ("cpus-per-gpu", "3")]
    found = directives.parse(script, {"SBATCH_TIMELIMIT": "9"}, typed)
    assert {name: one.value for name, one in found.items()} == dict(typed) | {"job-name": "kept"}


def test_trackable_resources_are_read_as_the_older_options():
    found = parsed(
        "#SBATCH --tres-per-task=cpu=4,gres/gpu:a100=2 --tres-bind=gres/gpu:single:1+gres/nic:closest"
    )
    assert found == {"cpus-per-task": "4", "gpus-per-task": "a100:2", "gpu-bind": "single:1"}
    with pytest.raises(InvalidError, match="line 2: --tres-per-task: dibs does not support 'license/a=1'"):
        parsed("#SBATCH --tres-per-task=license/a=1")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("now", timedelta()),
        ("now+60", timedelta(seconds=60)),
        ("NOW+2hours", timedelta(hours=2)),
        ("16:00", "2030-06-15T16:00"),
        ("12:59:30", "2030-06-16T12:59:30"),
        ("12:30am", "2030-06-16T00:30"),
        ("4:00 PM", "2030-06-15T16:00"),
        ("midnight", "2030-06-16"),
        ("tomorrow", "2030-06-16"),
        ("tomorrowTteatime", "2030-06-16T16:00"),
        ("01/20", "2031-01-20"),
        ("07/20/31-08:15", "2031-07-20T08:15"),
        ("072031", "2031-07-20"),
        ("2030-01-20T12:34:56", "2030-01-20T12:34:56"),
    ],
)
def test_times_are_read_as_slurm_reads_them(text, meant):
    assert times.parse(text, NOW) == (datetime.fromisoformat(meant) if isinstance(meant, str) else meant)


@pytest.mark.parametrize(
    "text", ["", "soon", "now+1month", "25:00", "13:00pm", "20/01", "16", "noon 13:00", "2030-01-20T12:00Z"]
)
def test_any_other_time_is_refused(text):
    with pytest.raises(InvalidError, match="is not a time"):
        times.parse(text, NOW)


SITE = {
    "partitions": {"small": ["room=a"], "big": ["room=b"], "all": []},
    "default": "small",
    "gpu_types": {"v100": ["room=b"]},
}
WORKERS = [
    {"name": name, "labels": {"name": name, "room": name[0]}, "total": {"cpu": cpus}, "allocation": None}
    for name, cpus in (("a1", 2), ("a2", 2), ("b1", 8), ("c1", 8))
]


@pytest.mark.parametrize(
    ("header", "require", "nodes"),
    [
        ("-n4", ["room=a"], 2),
        ("-n4 -p big", ["room=b"], None),
        ("-p big,small", ["name in b1,a1,a2"], None),
        ("-p big,all", [], None),
        ("-p dibs --gres=gpu:v100", ["room=b"], None),
        ("-p all -C v100", ["room=b"], None),
    ],
)
def test_partitions_and_types_of_gpu_mean_what_the_site_says(header, require, nodes):
    request = BatchRequest("job.sh", directives.parse(f"#SBATCH {header}", {}), {})
    options = NodeNeeds(request, WORKERS, site=SITE).options()
    assert (options["require"], options["nodes"]) == (require, nodes)


def test_a_type_of_gpu_is_refused_as_such_on_a_site_with_no_gpus():
    request = BatchRequest("job.sh", directives.parse("#SBATCH --gres=gpu:a100:1", {}), {})
    with pytest.raises(InvalidError, match="the site has no GPUs"):
        NodeNeeds(request, WORKERS, site=SITE).options()
