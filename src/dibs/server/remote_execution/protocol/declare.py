"""Turns annotated classes into Protocol Buffers messages, so that dibs needs no generated code.

Generated code is tied to a range of versions of `protobuf`, and registers its names in a pool that the whole
process shares. These messages have a pool of their own, so they cannot clash with another package's.

    @message("example.package")
    class Person(Message):
        name: str = field(1)
        parents: MutableSequence[Parent] = field(2)

A message must be declared after the messages that it contains.
"""

import inspect
from collections.abc import Callable, MutableSequence
from enum import IntEnum
from typing import Annotated, Any, TypeVar, cast, dataclass_transform, get_args, get_origin

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

Int32 = Annotated[int, "int32"]
Int64 = Annotated[int, "int64"]
UInt32 = Annotated[int, "uint32"]

_SCALARS: dict[object, "FieldDescriptorProto.Type.ValueType"] = {
    str: FieldDescriptorProto.TYPE_STRING,
    bytes: FieldDescriptorProto.TYPE_BYTES,
    bool: FieldDescriptorProto.TYPE_BOOL,
    Int32: FieldDescriptorProto.TYPE_INT32,
    Int64: FieldDescriptorProto.TYPE_INT64,
    UInt32: FieldDescriptorProto.TYPE_UINT32,
}
_POOL = descriptor_pool.DescriptorPool()


def field(number: int) -> Any:
    """Gives a field its number on the wire. A message's constructor takes any of its fields by keyword."""
    return number


@dataclass_transform(kw_only_default=True)
def message(package: str) -> Callable[[type[M]], type[M]]:
    """Returns a decorator that replaces a class with the message class that its annotations describe."""

    def declare(declared: type[M]) -> type[M]:
        name = f"{package}.{declared.__name__}"
        file = FileDescriptorProto(name=name, package=package, syntax="proto3")
        fields = file.message_type.add(name=declared.__name__).field
        for field_name, annotation in inspect.get_annotations(declared).items():
            _set_type(file, fields.add(name=field_name, number=getattr(declared, field_name)), annotation)
        _POOL.Add(file)
        return cast(type[M], message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name)))

    return declare


def _set_type(file: FileDescriptorProto, entry: FieldDescriptorProto, annotation: Any) -> None:
    repeated = get_origin(annotation) is MutableSequence
    entry.label = entry.LABEL_REPEATED if repeated else entry.LABEL_OPTIONAL
    kind = get_args(annotation)[0] if repeated else annotation
    if kind in _SCALARS:
        entry.type = _SCALARS[kind]
        return
    if issubclass(kind, IntEnum):
        entry.type, name = entry.TYPE_ENUM, _declare_enum(kind)
    else:
        entry.type, name = entry.TYPE_MESSAGE, kind.DESCRIPTOR.full_name
    entry.type_name = f".{name}"
    if name not in file.dependency:
        file.dependency.append(name)


def _declare_enum(kind: type[IntEnum]) -> str:
    """Adds an enum to the pool, and returns its full name. Adding the same enum again changes nothing."""
    # The names of values must differ throughout a package, so each enum has a package of its own.
    name = f"{kind.__name__}.Value"
    file = FileDescriptorProto(name=name, package=kind.__name__, syntax="proto3")
    values = file.enum_type.add(name="Value").value
    for member in kind:
        values.add(name=member.name, number=member.value)
    _POOL.Add(file)
    return name
