"""A plain gRPC client of the Remote Execution API, set up from the lines that `dibs bazelrc` prints."""

import shlex
import uuid
from hashlib import sha256
from pathlib import Path

import grpc
import pytest

from dibs.server.remote_execution.protocol import google_messages as google
from dibs.server.remote_execution.protocol import messages, methods


def digest_of(content):
    return messages.BlobDigest(hash=sha256(content).hexdigest(), size_bytes=len(content))


def blob_name(digest):
    return f"blobs/{digest.hash}/{digest.size_bytes}"


def upload_name(digest):
    return f"uploads/{uuid.uuid4()}/{blob_name(digest)}"


def bazel_options(lines):
    return dict(shlex.split(line)[1].removeprefix("--").split("=", 1) for line in lines.splitlines())


def refusal(code, action):
    """Checks that a call fails with the status of this name, and returns the error."""
    with pytest.raises(grpc.RpcError) as caught:
        action()
    assert caught.value.code().name == code, caught.value.details()
    return caught.value


def missing_in(error):
    """The blobs that a FAILED_PRECONDITION asks the client to upload."""
    status = google.RpcStatus.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
    (detail,) = status.details
    assert detail.type_url == "type.googleapis.com/google.rpc.PreconditionFailure"
    violations = google.PreconditionFailure.FromString(detail.value).violations
    return [one.subject for one in violations if one.type == "MISSING"]


class BuildClient:
    def __init__(self, options, token=None):
        self.options = options
        self.token = token or options["remote_header"].removeprefix("authorization=Bearer ")
        self.headers = [("authorization", f"Bearer {self.token}")]
        self.channel = grpc.secure_channel(
            options["remote_executor"].removeprefix("grpcs://"),
            grpc.ssl_channel_credentials(Path(options["tls_certificate"]).read_bytes()),
            [
                ("grpc.enable_http_proxy", 0),
                ("grpc.use_local_subchannel_pool", 1),
                ("grpc.max_reconnect_backoff_ms", 200),
            ],
        )

    @classmethod
    def of(cls, site):
        return cls(bazel_options(site.dibs("bazelrc").stdout))

    def with_token(self, token):
        return BuildClient(self.options, token)

    def call(self, method, request=None, headers=(), **fields):
        """Calls a method with a request or its fields. For a stream, the request or answer is an iterator."""
        sides = ["stream" if one else "unary" for one in (method.streams_requests, method.streams_responses)]
        stub = getattr(self.channel, "_".join(sides))(
            method.path, method.request.SerializeToString, method.response.FromString
        )
        request = method.request(**fields) if request is None else request
        return stub(request, timeout=60, metadata=[*self.headers, *headers], wait_for_ready=True)

    def missing(self, *digests):
        return list(self.call(methods.FIND_MISSING_BLOBS, blob_digests=digests).missing_blob_digests)

    def put(self, content):
        """Uploads bytes or a message, and returns the digest."""
        content = content if isinstance(content, bytes) else content.SerializeToString()
        digest = digest_of(content)
        assert self.write(upload_name(digest), content) == len(content)
        return digest

    def write(self, name, content, offset=0, finish=True, piece_bytes=2**18):
        """Sends the content as the part of a blob that begins at `offset`. Returns the committed size."""
        requests = (
            google.WriteRequest(
                resource_name="" if at else name,
                write_offset=offset + at,
                data=content[at : at + piece_bytes],
                finish_write=finish and at + piece_bytes >= len(content),
            )
            for at in range(0, len(content) or 1, piece_bytes)
        )
        return self.call(methods.WRITE, requests).committed_size

    def read(self, digest, **fields):
        return b"".join(
            one.data for one in self.call(methods.READ, resource_name=blob_name(digest), **fields)
        )

    def result(self, action):
        """The cached result of an action, or None."""
        try:
            return self.call(methods.GET_ACTION_RESULT, action_digest=action)
        except grpc.RpcError as error:
            assert error.code().name == "NOT_FOUND", error.details()
            return None
