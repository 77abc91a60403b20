import cProfile
import pstats
from pathlib import Path

import pytest

from dibs.client.readers.job_files import workflow

FILES = {
    "jobs.toml": """
[defaults]
time = "01:30:00"
shell = true
env = { A = "no", B = "default" }

[steps.report]
command = "cat *.out; echo $A $B"
after = "work"
env = { B = "1.10" }

[steps.work]
command = ["echo", "{}", ">", "{}.out"]
each_line = "list.txt"
max-running = 1
""",
    "jobs.yaml": """
x-shared: &shared {time: 01:30:00, shell: yes}
defaults:
  <<: *shared
  env: {A: no, B: default}
steps:
  report:
    command: |
      cat *.out
      echo $A $B
    after: [work]
    env: {B: 1.10}
  work:
    command: [echo, "{}", ">", "{}.out"]
    each_line: [x, y]
    max_running: 1
""",
    "jobs.json": """
{"defaults": {"time": "90m", "shell": true, "env": {"A": "no"}},
 "steps": {"report": {"command": "cat *.out; echo $A $B", "after": ["work"], "env": ["B=1.10"]},
           "work": {"command": "echo {} > {}.out", "each_line": "list.txt"}}}
""",
}


@pytest.mark.parametrize("name", FILES)
def test_a_job_file_runs_its_steps_in_order(shared, name):
    Path("list.txt").write_text("x\ny\n")
    Path(name).write_text(FILES[name])
    report, work = shared.submit("--file", name).split()
    shared.dibs("wait", report, work)
    job = shared.client.job(report)
    assert (job.name, job.logs(), job.info["time_s"]) == ("report", "x\ny\nno 1.10\n", 5400)


@pytest.mark.filterwarnings("ignore::UnicodeWarning")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_job_file_saved_on_windows_reads_the_same(name, encoding):
    Path("list.txt").write_text("x\ny\n")
    Path(name).write_text(FILES[name])
    clean = workflow(name, {})
    Path(name).write_text(FILES[name], encoding, newline="\r\n")
    assert workflow(name, {}) == clean


def test_options_on_the_command_line_win_and_a_key_covers_the_file(shared):
    Path("jobs.yaml").write_text(FILES["jobs.yaml"])
    first = shared.client.submit_file("jobs.yaml", time="5m", key="whole file", hold=True)
    again = shared.client.submit_file("jobs.yaml", time="5m", key="whole file", hold=True)
    assert [(job.id, 300) for job in first.values()] == [
        (job.id, job.info["time_s"]) for job in again.values()
    ]


@pytest.mark.parametrize(
    "text",
    [
        "steps:\n  a:\n    command:\tls\t\n",
        "---\nsteps: {a: {command: ls}}\n---\n",
        "x-1: &c pwd\nx-2: &c ls\nsteps: {a: {command: *c}}",
        "x-1: &a {command: ls}\nx-2: &b {command: pwd}\nsteps: {a: {<<: [*a, *b], cpu: ~}}",
    ],
)
def test_tabs_empty_documents_repeated_anchors_and_merges_are_valid_yaml(text):
    Path("jobs.yaml").write_text(text)
    assert workflow("jobs.yaml", {})["steps"]["a"]["command"] == ["ls"]


def test_a_given_encoding_is_the_job_files_and_that_of_lists_that_have_none():
    steps = "a: {command: эх, each_line: a}, b: {command: b, each_line: b, encoding: koi8-r}, c: {command: c}"
    Path("jobs.yaml").write_text(f"steps: {{{steps}}}", "cp1251")
    Path("a").write_text("да", "cp1251")
    Path("b").write_text("нет", "koi8-r")
    a, b, c = workflow("jobs.yaml", {"encoding": "cp1251"})["steps"].values()
    assert (a["command"], a["each_line"], b["each_line"], c["command"]) == (["эх"], ["да"], ["нет"], ["c"])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "j.json",
            '{"steps": {"a": {"cpu": 5e-1, "env": {"V": 1.10}, "command": [%s]}}}',
            "3.10 1e6 -0.50 7",
        ),
        ("j.toml", "[steps.a]\ncpu = 5e-1\nenv.V = 1.10\ncommand = [%s]", "3.10 1e6 1_0.0 inf 7 true"),
        ("j.toml", "[steps.a]\ncpu = 5e-1\nenv.V = 1.10\ncommand = [%s]", "0o755 1_000 +5 3.10 true"),
        ("j.toml", "steps.a = {cpu = 0.5, env.V = 1.10, command = [%s]}", "2027-03-01 2027-03-01T09:00:00Z"),
    ],
)
def test_numbers_and_dates_reach_a_command_as_they_are_written(name, text, words):
    Path(name).write_text(text % words.replace(" ", ", "))
    step = workflow(name, {})["steps"]["a"]
    assert (step["command"], step["env"], step["cpu"]) == (words.split(), {"V": "1.10"}, 0.5)


def test_a_bare_clock_a_list_of_indices_and_a_path_from_home_are_read(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "tags.csv").write_text("tags\na;b\nc;d\n")
    Path("j.toml").write_text(
        "steps.a = {command = 'ls', time = 01:30:00, array = [1, 5, '7-9']}\n"
        "steps.b = {command = 'ls', env.T = '{tags}', each_row = '~/tags.csv'}"
    )
    a, b = workflow("j.toml", {})["steps"].values()
    assert (a["time"], a["array"], b["each_row"]) == ("01:30:00", "1,5,7-9", [["tags"], ["a;b"], ["c;d"]])


def test_a_no_break_space_in_a_command_line_gets_a_note():
    Path("j.yaml").write_text("steps: {a: {command: ls\xa0-l}}")
    with pytest.warns(UserWarning, match="no-break space"):
        workflow("j.yaml", {})


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 15))
GOOD = "steps:\n  good: {command: 'true'}\n"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "j.yaml",
            GOOD + "  b: {command: ls, retrys: 1}",
            "step 'b': unknown key 'retrys'\nhint: did you mean 'retries'",
        ),
        ("j.yaml", GOOD + "defaults: {tme: 1h}", "defaults: unknown key 'tme'"),
        ("j.yaml", GOOD + "defaults: {max_time: 1h}", "did you mean 'time'"),
        ("j.yaml", GOOD + "defaults: {max_running: 1, max-running: 2}", "'max_running' appears twice"),
        ("j.yaml", "step: {}", "did you mean 'steps'"),
        (
            "j.yaml",
            GOOD + "  a: {command: ls, after: b}\n  b: {command: ls, after_any: a}",
            "cycle: a -> b -> a",
        ),
        ("j.yaml", GOOD + "  a: {command: ls, after: god}", "no step 'god'\nhint: did you mean 'good'"),
        ("j.yaml", GOOD + "  a: {command: ls, cpu: 999}", "step 'a': no worker can run"),
        ("j.yaml", GOOD + "  a: {command: ls, mem: [1]}", "step 'a': mem: expected"),
        ("j.yaml", GOOD + "  a: {command: ls, array: 1-3, after_each: good}", "cannot be paired"),
        ("j.yaml", GOOD + "  a: {cpu: 1}", "command is missing"),
        ("j.yaml", GOOD + "  a: {command: ls > out}", "set shell to true"),
        ("j.yaml", GOOD + "  a: {command: [echo, {}]}", "not text"),
        ("j.yaml", GOOD + "  good: {command: ls}", "appears twice"),
        ("j.yaml", GOOD + "\tbad", "line 3"),
        ("j.yaml", "steps: &a {a: *a}", "alias"),
        ("j.yaml", "", "the file is empty"),
        ("j.yaml", "```yaml\n" + GOOD, "remove the lines of ```"),
        ("j.yaml", "steps:\n\ta: {command: ls}", "with spaces, not tabs"),
        ("j.toml", "[steps.a]\ncommand =\xa0'ls'", "no-break space"),
        ("j.toml", "[steps.a]\ncommand = \u201cls\u201d", "curly quotes"),
        ("j.json", "// jobs\n{}", "JSON has no comments"),
        pytest.param("j.yaml", BOMB, "aliases written out", id="aliases"),
        pytest.param("j.yaml", "[" * 100_000, "nest", id="deep yaml"),
        pytest.param("j.json", "[" * 100_000, "nested", id="deep json"),
        pytest.param("j.toml", "a = " + "[" * 100_000, "nested", id="deep toml"),
        pytest.param("j.toml", "a." * 100_000 + "a = 1", "nested", id="deep toml key"),
        ("j.toml", "[steps.a]\ncommand = 'ls'\ntime = 60", "no unit"),
        ("j.toml", "[[steps]]\ncommand = 'ls'", "expected named steps"),
        ("j.json", '{"steps": {"a": {"command": "ls"},}}', "line 1"),
        ("j.json", '{"steps": {},\n}', "remove the comma"),
    ],
)
def test_a_bad_job_file_is_refused_whole_and_the_place_is_named(shared, name, text, words):
    Path(name).write_text(text)
    before = shared.client.jobs(all=True)[-1:]
    assert words in shared.dibs("submit", "--file", name, status=2).stderr
    assert [job.id for job in shared.client.jobs(all=True)[-1:]] == [job.id for job in before]


def test_a_plain_step_takes_few_calls_to_read_and_sends_no_empty_fields(tmp_path):
    steps = ",".join(f'"s{n}": {{"command": "echo  --n={n} ü"}}' for n in range(500))
    (path := tmp_path / "jobs.json").write_text(f'{{"steps": {{{steps}}}}}', encoding="utf-8")
    step = (profile := cProfile.Profile()).runcall(workflow, str(path), {})["steps"]["s7"]
    assert step["command"] == ["echo", "--n=7", "ü"] and list(step) == ["command", "folder", "umask"]
    assert pstats.Stats(profile).total_calls <= 150 * 500
