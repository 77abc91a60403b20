"""The cache's services on a real site, through a plain gRPC client."""

import os
import queue
from functools import partial

import grpc
import pytest

from dibs.model import limits
from dibs.server.remote_execution.protocol import google_messages as google
from dibs.server.remote_execution.protocol import messages as m
from dibs.server.remote_execution.protocol import methods
from tests.support.live_site import LiveSite, until
from tests.support.remote_execution import (
    BuildClient,
    blob_name,
    digest_of,
    missing_in,
    refusal,
    upload_name,
)

MIB = 2**20
METHODS = [one for one in vars(methods).values() if isinstance(one, methods.Method)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = LiveSite(tmp_path_factory.mktemp("builds") / "home")
    flags = "--listen", "127.0.0.1:0", "--remote-execution", "127.0.0.1:0", "--file-store-size", "64MiB"
    yield site.start(*flags, "--no-worker", "--share-cache")
    site.close()


@pytest.fixture(scope="module")
def owner(site):
    return BuildClient.of(site)


@pytest.fixture
def person(site, owner):
    def make(user, role="user"):
        made = site.http().post("/v1/tokens", json={"role": role, "user": user}).json()
        client = owner.with_token(made["token"])
        client.revoke = lambda: site.http().post("/v1/tokens/revoke", json={"ids": [made["id"]]})
        return client

    return make


def finished(client, method):
    answer = client.call(method, iter([method.request()]) if method.streams_requests else method.request())
    return list(answer) if method.streams_responses else answer


def stored_file(site, digest):
    return site.home / "files" / digest.hash[:2] / digest.hash


def test_the_capabilities_name_sha256_and_the_limit_of_a_batch(owner):
    found = owner.call(methods.GET_CAPABILITIES)
    assert list(found.cache_capabilities.digest_functions) == [m.DigestFunction.SHA256]
    assert found.cache_capabilities.max_batch_total_size_bytes == limits.BUILD_BATCH_BYTES
    assert (found.low_api_version.major, found.high_api_version.minor) == (2, 3)
    error = refusal("INVALID_ARGUMENT", lambda: owner.call(methods.FIND_MISSING_BLOBS, digest_function=9))
    assert "SHA-256" in error.details()


def test_every_method_checks_the_token_and_its_role(owner, person):
    nobody, revoked = owner.with_token("none"), person("ada")
    nobody.headers = []
    revoked.revoke()
    clients = [(one, "UNAUTHENTICATED") for one in (nobody, revoked, owner.with_token("dibs1_" + "A" * 120))]
    clients += [(person("ada", role), "PERMISSION_DENIED") for role in ("worker", "peer")]
    for method in METHODS:
        for client, code in clients:
            refusal(code, partial(finished, client, method))


def test_a_blob_is_its_uploaders_alone(person):
    ada, bob = person("ada"), person("bob", "admin")
    digest = ada.put(content := os.urandom(100))
    assert (ada.missing(digest), ada.read(digest)) == ([], content)
    assert bob.missing(digest, digest) == [digest]
    refusal("NOT_FOUND", lambda: bob.read(digest))
    refusal("NOT_FOUND", lambda: list(bob.call(methods.GET_TREE, root_digest=digest)))
    assert (
        bob.call(methods.BATCH_READ_BLOBS, digests=[digest]).responses[0].status.code == google.Code.NOT_FOUND
    )
    assert not bob.call(methods.QUERY_WRITE_STATUS, resource_name=upload_name(digest)).complete
    assert bob.read(bob.put(content)) == content


def test_the_empty_blob_needs_no_upload_and_a_wrong_size_is_another_blob(person):
    eve, empty = person("eve"), digest_of(b"")
    assert (eve.missing(empty), eve.read(empty)) == ([], b"")
    longer = m.BlobDigest(hash=eve.put(b"four").hash, size_bytes=5)
    assert eve.missing(longer) == [longer]
    refusal("NOT_FOUND", lambda: eve.read(longer))


@pytest.mark.parametrize(("hash", "size"), [("", 0), ("../" * 21 + "a", 1), ("A" * 64, 1), ("a" * 64, -1)])
def test_a_malformed_digest_is_refused(owner, hash, size):
    digest = m.BlobDigest(hash=hash, size_bytes=size)
    for action in (owner.missing, owner.read, lambda one: owner.write(upload_name(one), b"x")):
        refusal("INVALID_ARGUMENT", partial(action, digest))
    refusal("INVALID_ARGUMENT", lambda: owner.call(methods.GET_ACTION_RESULT, action_digest=digest))


def test_each_blob_of_a_batch_has_its_own_status(owner):
    good, bad = digest_of(b"good"), digest_of(b"promised")
    blobs = [m.BlobUpdate(digest=good, data=b"good"), m.BlobUpdate(digest=bad, data=b"received")]
    blobs.append(m.BlobUpdate(digest=digest_of(b"zstd"), data=b"zstd", compressor=1))
    written = owner.call(methods.BATCH_UPDATE_BLOBS, requests=blobs).responses
    assert [one.status.code for one in written] == [0, *[google.Code.INVALID_ARGUMENT] * 2]
    read = owner.call(methods.BATCH_READ_BLOBS, digests=[bad, good]).responses
    assert [(one.status.code, one.data) for one in read] == [(google.Code.NOT_FOUND, b""), (0, b"good")]
    large = m.BlobUpdate(digest=digest_of(data := bytes(limits.BUILD_BATCH_BYTES + 1)), data=data)
    refusal("INVALID_ARGUMENT", lambda: owner.call(methods.BATCH_UPDATE_BLOBS, requests=[large]))
    refusal("INVALID_ARGUMENT", lambda: owner.call(methods.BATCH_READ_BLOBS, digests=[large.digest]))


@pytest.mark.soak
def test_a_client_that_drops_its_answer_leaves_no_error_in_the_log(site, owner):
    unknown = [digest_of(b"%d" % number) for number in range(limits.BUILD_BATCH_BLOBS + 1)]
    refusal("INVALID_ARGUMENT", lambda: owner.call(methods.BATCH_READ_BLOBS, digests=unknown))
    # The answer is larger than this client accepts.
    refusal("RESOURCE_EXHAUSTED", lambda: owner.call(methods.BATCH_READ_BLOBS, digests=unknown[1:]))
    assert owner.missing() == [] and "Traceback" not in (site.home / "server.log").read_text()


def test_a_read_takes_an_offset_and_a_limit(owner):
    digest = owner.put(content := os.urandom(3 * MIB + 5))
    assert owner.read(digest) == content
    for offset, limit in [(1, 0), (MIB - 2, 4), (MIB, MIB), (3 * MIB, 100), (len(content), 0)]:
        assert owner.read(digest, read_offset=offset, read_limit=limit) == content[offset:][: limit or None]
    for offset in (-1, len(content) + 1):
        refusal("OUT_OF_RANGE", partial(owner.read, digest, read_offset=offset))
    assert next(owner.call(methods.READ, resource_name=f"some/instance/{blob_name(digest)}")).data


@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_content_that_does_not_match_its_digest_is_not_stored(owner, size):
    digest = digest_of(content := os.urandom(size))
    for wrong in (content[::-1], content[1:], content + b"x"):
        refusal("INVALID_ARGUMENT", partial(owner.write, upload_name(digest), wrong))
    assert owner.missing(digest) == [digest]


def held_open(client, name, content):
    """Begins a write, and keeps its stream open. Returns the call, and a queue that None ends."""
    requests = queue.Queue()
    requests.put(google.WriteRequest(resource_name=name, data=content))
    write = client.channel.stream_unary(methods.WRITE.path, google.WriteRequest.SerializeToString)
    return write.future(iter(requests.get, None), metadata=client.headers, timeout=30), requests


def test_a_broken_upload_is_resumed_where_it_stopped(site, owner):
    digest = digest_of(content := os.urandom(3 * MIB))
    status = partial(owner.call, methods.QUERY_WRITE_STATUS, resource_name=(name := upload_name(digest)))
    assert (status().committed_size, status().complete) == (0, False)
    call, requests = held_open(owner, name, content[:MIB])
    until(lambda: any(file.stat().st_size == MIB for file in (site.home / "files/incoming").glob("*")))
    call.cancel()
    requests.put(None)
    assert until(lambda: status().committed_size) == MIB
    refusal("ABORTED", lambda: owner.write(name, content[5:], offset=5))
    assert owner.write(name, content[MIB : 2 * MIB], offset=MIB, finish=False) == 2 * MIB
    assert owner.write(name, content[2 * MIB :], offset=2 * MIB) == 3 * MIB
    assert status().complete and owner.read(digest) == content
    assert owner.write(upload_name(digest), content[:10], finish=False) == 3 * MIB


def test_revoking_a_token_ends_its_streams(person, site):
    ada = person("ada")
    call, requests = held_open(ada, upload_name(digest_of(os.urandom(2 * MIB))), bytes(MIB + 1))
    until(lambda: any(file.stat().st_size > MIB - 1 for file in (site.home / "files/incoming").glob("*")))
    ada.revoke()
    assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    requests.put(None)


def test_a_blob_that_cannot_fit_is_refused_at_once(owner):
    name = upload_name(m.BlobDigest(hash="a" * 64, size_bytes=2**40))
    assert "store is full" in refusal("RESOURCE_EXHAUSTED", lambda: owner.write(name, bytes(MIB))).details()


def test_a_tree_comes_in_pages_without_its_missing_folders(owner):
    def folder(*children):
        return m.Directory(
            directories=[m.DirectoryNode(name=str(i), digest=one) for i, one in enumerate(children)]
        )

    leaf = m.Directory(symlinks=[m.SymlinkNode(name="a", target="b")])
    middle = folder(owner.put(leaf), digest_of(b"never sent"))
    root = folder(owner.put(middle), owner.put(leaf))
    tree = partial(owner.call, methods.GET_TREE, root_digest=owner.put(root))
    assert [list(page.directories) for page in tree()] == [[root, middle, leaf]]
    first, last = tree(page_size=2)
    assert (list(last.directories), last.next_page_token) == ([leaf], "")
    assert list(tree(page_token=first.next_page_token)) == [last]
    refusal("INVALID_ARGUMENT", lambda: list(tree(page_token="x")))
    refusal("INVALID_ARGUMENT", lambda: list(tree(root_digest=owner.put(b"\xff no folder"))))


def result_with(part, client, digest):
    folder = m.Directory(files=[m.FileNode(name="f", digest=digest)])
    parent = m.Directory(directories=[m.DirectoryNode(name="d", digest=client.put(folder))])
    tree = client.put(m.Tree(root=parent, children=[folder]))
    return {
        "file": m.ActionResult(output_files=[m.OutputFile(path="f", digest=digest)]),
        "stderr": m.ActionResult(stderr_digest=digest),
        "tree": m.ActionResult(output_directories=[m.OutputDirectory(path="d", tree_digest=tree)]),
        "folder": m.ActionResult(
            output_directories=[m.OutputDirectory(path="d", root_directory_digest=client.put(parent))]
        ),
    }[part]


@pytest.mark.parametrize("part", ["file", "stderr", "tree", "folder"])
def test_a_result_counts_only_while_all_its_blobs_are_stored(site, owner, part):
    action, output = owner.put(m.Action(salt=os.urandom(8))), digest_of(content := os.urandom(8))
    result = result_with(part, owner, output)
    update = partial(owner.call, methods.UPDATE_ACTION_RESULT, action_digest=action, action_result=result)
    assert missing_in(refusal("FAILED_PRECONDITION", update)) == [blob_name(output)]
    assert owner.result(action) is None
    owner.put(content)
    assert update() == owner.result(action) == result
    stored_file(site, output).unlink()
    assert owner.result(action) is None


def test_a_result_may_name_one_large_folder_many_times(owner):
    file = owner.put(os.urandom(8))
    tree = owner.put(m.Tree(root={"files": [{"name": str(one), "digest": file} for one in range(10_000)]}))
    result = m.ActionResult(output_directories=[{"path": str(n), "tree_digest": tree} for n in range(10_000)])
    assert owner.call(methods.UPDATE_ACTION_RESULT, action_digest=file, action_result=result) == result


def test_only_workers_send_small_outputs(site, person):
    for role in ("user", "peer"):
        headers = dict(person("ada", role).headers)
        refused = site.http().post("/v1/files/small", json={"contents": []}, headers=headers)
        assert "needs the role worker or admin" in refused.text


def test_bazelrc_says_when_no_worker_would_run_an_action(site):
    assert "dibs worker attach" in site.dibs("bazelrc").stderr


def test_an_uploaded_result_serves_nobody_else_even_in_a_shared_cache(owner, person):
    action, bob = owner.put(m.Action(salt=b"poison")), person("bob")
    owner.call(methods.UPDATE_ACTION_RESULT, action_digest=action, action_result=m.ActionResult(exit_code=0))
    assert bob.put(m.Action(salt=b"poison")) == action
    assert owner.result(action) is not None and bob.result(action) is None


def test_a_damaged_blob_is_not_served_and_is_asked_for_again(site, owner):
    digest = owner.put(content := os.urandom(MIB // 2))
    (path := stored_file(site, digest)).chmod(0o600)
    path.write_bytes(content[::-1])
    refusal("NOT_FOUND", lambda: owner.read(digest))
    assert owner.missing(digest) == [digest]


def test_a_full_store_evicts_the_oldest_blobs_with_their_results_and_a_prune_evicts_none(site, owner):
    action = owner.put(m.Action(salt=b"old"))
    owner.call(methods.UPDATE_ACTION_RESULT, action_digest=action, action_result=m.ActionResult(exit_code=0))
    site.dibs("prune", "--older-than", "0s")
    assert owner.result(action) is not None
    first, *_, last = (owner.put(bytes([number]) * 16 * MIB) for number in range(4))
    assert owner.missing(action, first, last) == [action, first]
    assert owner.put(m.Action(salt=b"old")) == action and owner.result(action) is None
