"""Compares the client's requests, and the types of their answers, with the server's routes."""

import ast
import inspect
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import get_args, get_origin, get_type_hints, is_typeddict

import pytest
from litestar.response import Stream
from msgspec import NODEFAULT
from msgspec import inspect as types

import dibs
from dibs.client.http import answers, requests
from dibs.client.http.requests import ApiRequest
from dibs.model.jobs.function_calls import News
from dibs.server.api import app, streams
from dibs.server.api.schemas import Chunk, Progress
from dibs.server.audit.routes import EventView
from dibs.server.claims.schemas import Availability, LeaseView

SOURCE = Path(dibs.__file__).parent
# A streaming route's signature does not name the type of its lines.
LINES = {
    "logs": Chunk,
    "output": Chunk,
    "watch": Progress,
    "watch_calls": News,
    "watch_booking": Availability,
    "await_lease": LeaseView,
    "await_offer": LeaseView,
    "follow_events": EventView,
}
DICTS = ("spec", "workflow", "needs", "batch", "when", "changes", "sizes", "filters")
SAMPLES = {name: [{}] for name in DICTS} | {
    "action": get_args(requests.JobAction),
    "keys": [b"q"],
    "block": [b"q"],
    "contents": [[b"q"]],
}


def answer_type(function):
    """Returns the type of the answer as the server sends it."""
    if function is requests.submit_workflow:
        return get_type_hints(function({}).expand, localns={"answers": answers})["answer"]
    returned = get_type_hints(function, localns={"answers": answers})["return"]
    return get_args(returned)[0] if get_origin(returned) is ApiRequest else None


BUILDERS = {
    name: function
    for name, function in inspect.getmembers(requests, inspect.isfunction)
    if function.__module__ == requests.__name__ and answer_type(function)
}
each_request = pytest.mark.parametrize("name", BUILDERS)


def samples(name):
    """Builds the request once for each action that it may take. The text "1" passes for any other value."""
    choices = [SAMPLES.get(one, ["1"]) for one in inspect.signature(BUILDERS[name]).parameters]
    return [BUILDERS[name](*arguments) for arguments in product(*choices)]


@pytest.fixture(scope="module")
def route_of():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        routes = app.create(None)._app.routes

    def find(request):
        # A fixed path, such as /jobs/watch, wins over one with a parameter.
        for route in sorted(routes, key=lambda route: route.path.count("{")):
            if re.fullmatch(re.sub("{.*?}", "1", route.path), f"/v1{request.path}"):
                for handler in route.route_handlers:
                    if request.method in handler.http_methods:
                        return handler
        pytest.fail(f"the server has no route {request.method} {request.path}")

    return find


def may_be_absent(field, omits_defaults):
    """msgspec describes a field whose default is UNSET as optional and without a default."""
    return not field.required and (omits_defaults or field.default is field.default_factory is NODEFAULT)


def as_json(kind):
    """Describes the JSON of a type, so that a struct and a TypedDict can be compared. `?` marks a key that
    may be absent."""
    match kind:
        case types.StructType(cls=cls, fields=fields):
            omits = (get_origin(cls) or cls).__struct_config__.omit_defaults
            return {one.encode_name + "?" * may_be_absent(one, omits): as_json(one.type) for one in fields}
        case types.TypedDictType(fields=fields):
            return {one.name + "?" * (not one.required): as_json(one.type) for one in fields}
        case types.ListType(item_type=item):
            return [as_json(item)]
        case types.DictType(key_type=key, value_type=value):
            return ("dict", as_json(key), as_json(value))
        case types.UnionType(types=members):
            return ("union", *sorted(map(as_json, members), key=str))
        case types.EnumType() | types.LiteralType() | types.BytesType():
            return "StrType"
    return type(kind).__name__


@each_request
def test_a_request_sends_only_what_its_route_takes(name, route_of):
    for request in samples(name):
        parameters = route_of(request).parsed_fn_signature.parameters
        known = {getattr(one.kwarg_definition, "query", None) or one.name for one in parameters.values()}
        assert set(request.query or ()) <= known
        assert request.body is not None or "data" not in parameters or parameters["data"].is_optional
        if request.body:
            body = types.type_info(parameters["data"].annotation)
            fields = (body.types[0] if isinstance(body, types.UnionType) else body).fields
            assert set(request.body) <= {field.encode_name for field in fields}


@each_request
def test_the_type_of_an_answer_matches_the_servers_schema(name, route_of):
    expected = answer_type(BUILDERS[name])
    for request in samples(name):
        handler = route_of(request)
        sent = get_type_hints(handler.fn)["return"]
        assert (handler.media_type == streams.LINES) == (get_origin(expected) is Iterator)
        if get_origin(expected) is Iterator:
            assert as_json(types.type_info(get_args(expected)[0])) == as_json(types.type_info(LINES[name]))
        elif expected is bytes:
            assert sent is Stream
        else:
            assert as_json(types.type_info(expected)) == as_json(types.type_info(sent))


def test_every_answer_type_is_compared_with_a_schema():
    def reached(kind):
        yield (origin := get_origin(kind) or kind)
        fields = get_type_hints(origin).values() if is_typeddict(origin) else ()
        for inner in (*get_args(kind), *fields):
            yield from reached(inner)

    compared = {kind for function in BUILDERS.values() for kind in reached(answer_type(function))}
    # The first two are base classes, and the last is put together by the client.
    rest = {answers.PageJson, answers.ClaimJson, answers.TopJson}
    assert set(filter(is_typeddict, vars(answers).values())) - compared == rest


def test_no_other_module_builds_a_request():
    def builds(node):
        if not isinstance(node, ast.Call):
            return False
        changed = {keyword.arg for keyword in node.keywords} & {"method", "path", "query", "body"}
        called = ast.unparse(node.func)
        return re.search(r"\bApiRequest(\[.*\])?$", called) or (called.endswith("._replace") and changed)

    users = (path for path in SOURCE.rglob("*.py") if "dibs.client" in path.read_text())
    builders = {path for path in users if any(map(builds, ast.walk(ast.parse(path.read_text()))))}
    assert builders == {Path(requests.__file__)}


def test_no_command_loads_the_answer_types():
    script = """
import sys
from dibs import AsyncClient, Executor
from dibs.cli.main import cli
cli.main(["--help"], standalone_mode=False)
assert "dibs.cli.commands.top" in sys.modules and "dibs.client.http.answers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_a_command_on_a_unix_socket_does_not_load_tls(shared):
    imports = shared.dibs("ls", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert " dibs.client.http.connection\n" in imports
    assert " _ssl\n" not in imports
