"""The table of job options agrees with the declarations that repeat it, and its rules take effect."""

import subprocess
import sys

import pytest
from msgspec import NODEFAULT, msgpack, structs

from dibs.cli.commands.jobs.submit import run, submit
from dibs.client.handles import ExecutorOptions
from dibs.client.options import JobOptions, NeedsOptions
from dibs.model.jobs import options
from dibs.model.jobs.options import AtPeers, Destination, Form, Option, Rules
from dibs.model.jobs.program import Program
from dibs.model.jobs.spec import JobSpec, ProcessOptions
from dibs.model.protocol.peer_messages import RemoteAttempt
from dibs.model.protocol.worker_messages import Files, Start
from dibs.model.records import Claim, SchedulingSpec
from dibs.model.resources import Needs, Shape
from dibs.model.states import ClaimState, Kind
from dibs.server.files.result_cache import IN_FIRST_PARTS
from dibs.server.peers.inbound.jobs import job_spec

STRUCTS = {
    Destination.SCHEDULING: [SchedulingSpec],
    Destination.PROCESS: [Program, Start, RemoteAttempt],
    Destination.FILES: [Files],
}


def names(among=options.OPTIONS, **rules):
    return {one.name for one in among if all(getattr(one.rules, rule) == rules[rule] for rule in rules)}


def test_every_field_of_a_spec_is_in_the_table_once():
    assert sorted(one.name for one in options.IN_SPEC) == sorted(JobSpec.__struct_fields__)
    assert len(options.BY_NAME) == len(options.OPTIONS)
    assert names(options.NEEDS) == set(Needs.__struct_fields__) == set(NeedsOptions.__annotations__)


def test_every_keyword_of_the_clients_is_in_the_table():
    assert set(JobOptions.__annotations__) == names(options.GIVEN_BY_USERS)
    assert set(ExecutorOptions.__annotations__) - {
        "python",
        "max_workers",
        "initializer",
        "initargs",
        "detach",
    } <= names(for_functions=True)
    switches = {name for name, kind in JobOptions.__annotations__.items() if kind is bool}
    assert switches == {one.name for one in options.OPTIONS if one.form is Form.SWITCH}


@pytest.mark.parametrize("command", [submit, run])
def test_the_commands_have_no_job_option_of_their_own(command):
    own = {"path", "script", "as_json", "dry_run", "command"}
    assert {one.name for one in command.params} - own == names(options.GIVEN_BY_USERS)


def test_no_option_can_be_left_unclassified():
    assert Rules._field_defaults == {} and "rules" not in Option._field_defaults
    for option in options.OPTIONS:
        assert [type(rule) for rule in option.rules] == list(Rules.__annotations__.values()), option.name


def test_every_option_names_a_field_that_its_destination_has():
    for option in options.OPTIONS:
        assert bool(option.field) == (option.destination in STRUCTS), option.name
        for struct in STRUCTS.get(option.destination, ()):
            assert option.field in struct.__struct_fields__, option.name
        if option.parse:
            assert option.destination in (Destination.SCHEDULING, Destination.PROCESS), option.name
    for field in structs.fields(ProcessOptions):
        assert field.name in {one.field for one in options.PROCESS_OPTIONS if one.parse}
        assert field.default is not NODEFAULT, "an older message or stored program would lack it"


def test_an_option_that_rules_out_prefetching_is_one_that_the_scheduler_sees():
    assert {options.BY_NAME[name].destination for name in names(prefetch=False)} == {Destination.SCHEDULING}


def test_every_option_of_the_cache_key_goes_into_it():
    assert names(in_cache_key=True) >= IN_FIRST_PARTS
    for name in names(in_cache_key=True) - IN_FIRST_PARTS:
        assert options.BY_NAME[name].destination in STRUCTS, name


def test_every_option_that_is_to_be_sent_to_peers_arrives():
    needs = Needs(cpu=1, mem=1, mem_peak=1, disk=1, gpu=1, gpu_mem=1, resource={"a": 1}, device=1)
    files = Files(
        subfolder="a", snapshot="a", prepare="a", outputs=["a"], image="a", image_id="a", entrypoint="a"
    )
    process = {one.field: 7 for one in options.PROCESS_OPTIONS_FOR_PEERS}
    sent = RemoteAttempt(
        ["a"], {"A": "a"}, {}, needs, files, grace_ms=1, stdin="a", warning=("INT", 1), **process
    )
    booking = Claim(1, Kind.BOOKING, "ada", Shape(()), ClaimState.ACTIVE, 0)
    # A spec is encoded without the fields that have their defaults.
    arrived = set(msgpack.decode(msgpack.encode(job_spec(sent, booking, limit_ms=1))))
    in_the_command_or_snapshot = {
        "launcher",
        "shell",
        "array",
        "each_line",
        "each_row",
        "grid",
        "input",
        "input_tree",
    }
    set_by_the_peer = {"booking", "clean_env", "lost_retries"}
    assert arrived - set_by_the_peer == names(at_peers=AtPeers.SENT) - in_the_command_or_snapshot


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--array 1-3 --max-running 0", "--max-running: must be at least 1, not 0"),
        ("--queue-timeout 5", "--queue-timeout: the duration 5 has no unit"),
        ("--after-each 999999", "--after-each: there is no job 999999"),
        ("--each-line missing", "--each-line: cannot read missing"),
        ("--gpu-mem lots", "--gpu-mem: 'lots'"),
        ("--array 1-3 --each-worker", "--array and --each-worker cannot be used together"),
        ("--cache --each-worker", "--each-worker and --cache cannot be used together"),
    ],
)
def test_messages_name_flags_as_they_are_typed(shared, flags, message):
    assert f"error: {message}" in shared.dibs("submit", *flags.split(), "true", status=2).stderr


def test_submitting_loads_no_slow_library():
    slow = "{'msgspec', 'charset_normalizer', 'yaml'}"
    script = f"import sys, dibs.cli.commands.jobs.submit; sys.exit(sorted({slow} & set(sys.modules)) or None)"
    subprocess.run([sys.executable, "-c", script], check=True)
