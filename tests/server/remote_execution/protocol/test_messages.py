"""Our messages and methods, beside the stubs that protoc generated for BuildStream."""

import os
import subprocess
import sys

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from dibs.server.remote_execution.protocol import google_messages, messages, methods
from tests.support.environments import environment

DUMP = """
import sys
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from buildstream._protos.build.bazel.remote.execution.v2 import remote_execution_pb2
from buildstream._protos.google.bytestream import bytestream_pb2
from buildstream._protos.google.rpc import code_pb2
files = {}
def add(file):
    for dependency in file.dependencies:
        add(dependency)
    files[file.name] = file
for module in (remote_execution_pb2, bytestream_pb2, code_pb2):
    add(module.DESCRIPTOR)
found = FileDescriptorSet()
for file in files.values():
    found.file.add().ParseFromString(file.serialized_pb)
sys.stdout.buffer.write(found.SerializeToString())
"""
METHODS = [one for one in vars(methods).values() if isinstance(one, methods.Method)]


@pytest.fixture(scope="module")
def theirs():
    # With _BST_COMPLETION, importing BuildStream loads none of its dependencies.
    env = os.environ | {"PYTHONPATH": str(environment("buildstream")), "_BST_COMPLETION": "1"}
    pool = descriptor_pool.DescriptorPool()
    for file in FileDescriptorSet.FromString(
        subprocess.check_output([sys.executable, "-c", DUMP], env=env)
    ).file:
        pool.Add(file)
    return pool


def compare(ours, theirs, compared):
    compared.add(ours.name)
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        shapes = [(one.number, one.type, one.is_repeated) for one in (field, other)]
        assert shapes[0] == shapes[1], field.full_name
        if field.message_type:
            compare(field.message_type, other.message_type, compared)
        for value in field.enum_type.values if field.enum_type else ():
            assert value.number == other.enum_type.values_by_name[value.name].number, field.full_name


def declared():
    modules = (messages, google_messages)
    return {name for module in modules for name, one in vars(module).items() if hasattr(one, "FromString")}


@pytest.mark.soak
def test_every_method_and_message_agrees_with_the_generated_stubs(theirs):
    compared = set()
    for method in METHODS:
        other = theirs.FindServiceByName(method.service).methods_by_name[method.name]
        assert (method.streams_requests, method.streams_responses) == (
            other.client_streaming,
            other.server_streaming,
        )
        compare(method.request.DESCRIPTOR, other.input_type, compared)
        compare(method.response.DESCRIPTOR, other.output_type, compared)
    served = {(method.service, method.name) for method in METHODS}
    assert served == {
        (name, one.name) for name, _ in served for one in theirs.FindServiceByName(name).methods
    }
    # These travel in blobs, in a header, or in an Any, which names their type.
    for name in ("Action", "Tree", "RequestMetadata", "ExecuteResponse", "ExecuteOperationMetadata"):
        ours = getattr(messages, name).DESCRIPTOR
        compare(ours, theirs.FindMessageTypeByName(ours.full_name), compared)
    compare(
        messages.ActionCommand.DESCRIPTOR,
        theirs.FindMessageTypeByName(f"{messages.PACKAGE}.Command"),
        compared,
    )
    assert declared() - compared == {"Message", "PreconditionFailure", "Violation"}
    codes = theirs.FindEnumTypeByName("google.rpc.Code").values
    assert {code.name: code.value for code in google_messages.Code} == {one.name: one.number for one in codes}


def test_the_error_details_agree_with_googles_package_and_do_not_clash_with_it():
    from google.rpc import error_details_pb2, status_pb2

    compared = set()
    compare(google_messages.RpcStatus.DESCRIPTOR, status_pb2.Status.DESCRIPTOR, compared)
    ours, theirs = google_messages.PreconditionFailure, error_details_pb2.PreconditionFailure
    compare(ours.DESCRIPTOR, theirs.DESCRIPTOR, compared)
    assert compared == {"RpcStatus", "Any", "PreconditionFailure", "Violation"}
    assert ours.DESCRIPTOR.full_name == theirs.DESCRIPTOR.full_name
