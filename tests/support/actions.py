"""Builds actions for a `BuildClient`, runs them, and reads their results."""

from typing import NamedTuple

from dibs.server.remote_execution.protocol import google_messages as google
from dibs.server.remote_execution.protocol import messages as m
from dibs.server.remote_execution.protocol import methods
from tests.support.remote_execution import digest_of


class Link(NamedTuple):
    target: str


def folder_message(files, put):
    """A dict is a folder, a `Link` is a link, and text is a file, which is executable if it has a `#!`."""
    folder = m.Directory()
    for name, content in sorted(files.items()):
        if isinstance(content, dict):
            folder.directories.add(name=name, digest=put(folder_message(content, put).SerializeToString()))
        elif isinstance(content, Link):
            folder.symlinks.add(name=name, target=content.target)
        else:
            folder.files.add(name=name, digest=put(content.encode()), is_executable=content.startswith("#!"))
    return folder


def upload_action(client, script, inputs=(), env=(), platform=(), action=(), **command):
    """Uploads an action and returns its digest. `script` is shell or a list, and `inputs` may be a digest."""
    blobs = []

    def put(content):
        blobs.append(m.BlobUpdate(digest=digest_of(content), data=content))
        return digest_of(content)

    is_digest = isinstance(inputs, m.BlobDigest)
    command = m.ActionCommand(
        arguments=["/bin/sh", "-c", script] if isinstance(script, str) else script,
        environment_variables=[m.EnvironmentVariable(name=name, value=env[name]) for name in env],
        **command,
    )
    action = m.Action(
        command_digest=put(command.SerializeToString()),
        input_root_digest=inputs if is_digest else put(folder_message(dict(inputs), put).SerializeToString()),
        platform=m.Platform(
            properties=[m.PlatformProperty(name=key, value=platform[key]) for key in platform]
        ),
        **dict(action),
    )
    digest = put(action.SerializeToString())
    client.call(methods.BATCH_UPDATE_BLOBS, requests=blobs)
    return digest


def start(client, digest, metadata=(), **request):
    """Returns the stream of an action's operations."""
    header = methods.REQUEST_METADATA_HEADER, m.RequestMetadata(**dict(metadata)).SerializeToString()
    return client.call(methods.EXECUTE, action_digest=digest, headers=[header], **request)


def stage_of(operation):
    return m.ExecutionStage(m.ExecuteOperationMetadata.FromString(operation.metadata.value).stage).name


def await_running(stream):
    """Returns the name of the operation and the id of its job, once the action runs."""
    name = next(one for one in stream if stage_of(one) == "EXECUTING").name
    return name, name.split("/")[1]


def response_of(stream, code="OK"):
    *_, last = stream
    assert last.done and stage_of(last) == "COMPLETED"
    response = m.ExecuteResponse.FromString(last.response.value)
    assert google.Code(response.status.code).name == code, response
    return response


def run(client, script, code="OK", **options):
    return response_of(start(client, upload_action(client, script, **options)), code)


def tree_content(client, digest):
    """Downloads an output folder, in the form that `folder_message` takes."""
    tree = m.Tree.FromString(client.read(digest))
    folders = {digest_of(one.SerializeToString()).hash: one for one in tree.children}

    def content(folder):
        return (
            {one.name: client.read(one.digest).decode() for one in folder.files}
            | {one.name: Link(one.target) for one in folder.symlinks}
            | {one.name: content(folders[one.digest.hash]) for one in folder.directories}
        )

    return content(tree.root)
