import pytest

from dibs.integrations.sbatch.pmi import wire
from dibs.integrations.sbatch.pmi.server import PmiServer, StepFailedError, process_mapping
from dibs.integrations.sbatch.pmi.step_folder import StepFolder

INIT = "cmd=init pmi_version=1 pmi_subversion=1\n"


def ask(server, rank, text):
    server.receive(rank, text.encode("latin-1"))
    return replies(server)


def replies(server):
    sent, server.outbox = server.outbox, []
    return [(rank, data.decode("latin-1")) for rank, data in sent]


def framed(body):
    return f"{len(body):<6}{body}"


@pytest.fixture
def server():
    """The server of the first of two nodes, which have two ranks each."""
    return PmiServer("world", [0, 0, 1, 1], [0, 1])


@pytest.mark.parametrize(
    ("nodes", "mapping"),
    [
        ([0, 0, 1, 1], "(vector,(0,2,2))"),
        ([0, 1, 0, 1], "(vector,(0,2,1),(0,2,1))"),
        ([0, 1, 0], "(vector,(0,2,1),(0,1,1))"),
        ([0, 0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3], "(vector,(0,2,2),(2,2,4))"),
        ([0, 1] * 200, "(vector,(0,2,1))"),
    ],
)
def test_ranks_are_told_which_of_them_share_a_node(nodes, mapping):
    assert process_mapping(nodes) == mapping


def test_a_barrier_waits_for_every_node_and_then_shows_what_they_put(server):
    assert ask(server, 0, "cmd=put kvsname=world key=a value=x =\xff y\n") == [(0, "cmd=put_result rc=0\n")]
    assert ask(server, 0, "cmd=barrier_in\n") == [] and not server.all_in_barrier
    assert ask(server, 1, "cmd=barr") == ask(server, 1, "ier_in\n") == [] and server.all_in_barrier
    assert server.published == {"a": "x =\xff y"}
    server.release({"b": "theirs"})
    assert replies(server) == [(0, "cmd=barrier_out rc=0\n"), (1, "cmd=barrier_out rc=0\n")]
    assert [text for _, text in ask(server, 1, "".join(f"cmd=get key={key}\n" for key in "abc"))] == [
        "cmd=get_result rc=0 value=x =\xff y\n",
        "cmd=get_result rc=0 value=theirs\n",
        "cmd=get_result rc=-1 msg=key_not_found\n",
    ]
    assert server.published == {} and not server.all_in_barrier


def test_pmi_2_keeps_semicolons_and_answers_a_wait_for_an_attribute_later(server):
    assert ask(server, 0, "cmd=init pmi_version=2 pmi_subversion=0\n") == [
        (0, "cmd=response_to_init rc=0 pmi_version=2 pmi_subversion=0\n")
    ]
    request = framed("cmd=info-getnodeattr;thrid=7;key=k;wait=TRUE;")
    assert [reply for char in request for reply in ask(server, 0, char)] == []
    assert ask(server, 1, framed("cmd=info-putnodeattr;key=k;value=a;;b=;;;")) == [
        (1, framed("cmd=info-putnodeattr-response;rc=0;")),
        (0, framed("cmd=info-getnodeattr-response;thrid=7;rc=0;value=a;;b=;;;found=TRUE;")),
    ]
    assert ask(server, 0, framed("cmd=kvs-get;key=k;")) == [
        (0, framed("cmd=kvs-get-response;rc=0;found=FALSE;"))
    ]


@pytest.mark.parametrize(
    ("sent", "cause", "status"),
    [
        ("cmd=abort exitcode=7\n", "task 1 has aborted", 7),
        ("cmd=abort exitcode=-1\n", "task 1 has aborted", 255),
        ("cmd=abort exitcode=256\n", "task 1 has aborted", 1),
        (framed("cmd=abort;isworld=TRUE;"), "task 1 has aborted", 1),
        (INIT * 2, "a program of task 1 has ended without MPI_Finalize", None),
        ("mcmd=spawn\n", "does not support the PMI request 'spawn'; use mpirun", None),
        ("\x1b[2Jhello\n", r"task 1 has written '\x1b[2Jhello\n' to PMI_FD", None),
        ("x" * wire.LONGEST_MESSAGE_BYTES, "more than 64 KiB", None),
        ("999999", "more than 64 KiB", None),
    ],
    ids=range(9),
)
def test_what_a_program_cannot_survive_ends_the_step(server, sent, cause, status):
    with pytest.raises(StepFailedError) as failure:
        ask(server, 1, sent)
    assert cause in str(failure.value) and failure.value.status == status


def test_a_task_may_end_unless_it_is_in_mpi_or_another_waits_for_it(server):
    ask(server, 0, f"{INIT}cmd=finalize\n{INIT}")
    with pytest.raises(StepFailedError, match="task 0 has ended without MPI_Finalize"):
        server.leave(0)
    server.leave(1)
    with pytest.raises(StepFailedError, match=r"task 1 has ended, .* use --mpi=none"):
        ask(server, 0, "cmd=barrier_in\n")


def test_nodes_exchange_values_until_one_of_them_has_lost_a_task(tmp_path):
    (tmp_path / "pmi").write_text("world\n1 0,2\n3 1\n")
    first, second = StepFolder(str(tmp_path), "1"), StepFolder(str(tmp_path), "3")
    assert (first.nodes, first.ranks, second.ranks) == ([0, 1, 0], [0, 2], [1])
    assert first.exchange({"a": "1"}) is None
    assert second.exchange({"b": "2"}) == {"a": "1"}
    second.note_left(1)
    assert first.exchange({"a": "1"}) == {"b": "2"}
    with pytest.raises(StepFailedError, match="task 1 has ended"):
        first.exchange({})
