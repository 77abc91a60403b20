"""The least that a server on grpcio can do for a cached build: `python -m benchmarks.bare_grpcio SOCKET`.

It reads the lines of `dibs bazelrc` from its input, asks that site each question once, and from then on
answers from memory. It has no TLS, checks no token and decodes nothing.
"""

import re
import sys
from functools import cache
from pathlib import Path

import grpc
import uvloop

from dibs.server.remote_execution.protocol import methods


def _handlers(lines):
    certificate = Path(re.search(r"certificate=(\S+)", lines)[1]).read_bytes()
    site = grpc.secure_channel(
        re.search(r"grpcs://(\S+)", lines)[1], grpc.ssl_channel_credentials(certificate)
    )
    headers = [("authorization", re.search(r"Bearer [\w-]+", lines)[0])]

    def handler(method):
        @cache
        def answers(request):
            return list(site.unary_stream(method.path)(request, metadata=headers))

        async def one(request, _):
            return answers(request)[0]

        async def several(request, _):
            for answer in answers(request):
                yield answer

        if method.streams_responses:
            return {method.name: grpc.unary_stream_rpc_method_handler(several)}
        return {method.name: grpc.unary_unary_rpc_method_handler(one)}

    served = (methods.GET_CAPABILITIES, methods.GET_ACTION_RESULT, methods.READ)
    return [grpc.method_handlers_generic_handler(method.service, handler(method)) for method in served]


async def _serve(socket, lines):
    server = grpc.aio.server(handlers=_handlers(lines))
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], sys.stdin.read()))
