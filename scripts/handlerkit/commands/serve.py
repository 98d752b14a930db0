"""Host a handler's bundle on this machine, under the server that it is deployed with, and with a playground."""

import argparse
import functools
import socket
from typing import get_args

from .. import output
from ..checks.packages.drift import announce_drift
from ..common.errors import Fault
from ..common.manifest import Server
from ..common.server import options
from ..errors import Failure, UsageError
from ..local.own_server import OwnServer
from ..local.platform_server import PlatformServer
from ..local.playground import Served
from ..local.staging import interrupt_on_signals
from ..local.supervisor import supervise
from ..workspace import Handler, find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--server", choices=get_args(Server), help="overrules the manifest's [deploy] server")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    parser.add_argument("--reload", action="store_true", help="load the handler again after every edit")
    options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    server = args.server or _declared_server(handler)
    if server == "vllm":
        raise UsageError(
            "The server is vllm, which runs in the platform's own container and none of this handler's code.",
            "Add `--server handlerkit` to answer the same OpenAI client from the same weights on this machine.",
            kind="no-local-vllm",
        )
    announce_drift(handler)
    served = Served(handler, demo=args.demo, server=server)
    server_type = OwnServer if server == "handlerkit" else PlatformServer
    # The port comes first: a clash should not cost a model load.
    with interrupt_on_signals(), _listen(args.host, args.port) as listener:
        announce = functools.partial(_announce, served, listener)
        try:
            supervise(server_type(served, listener, args), served, reload=args.reload, announce=announce)
        except KeyboardInterrupt:
            if served.version == 0:  # Once it has served, Ctrl-C is its normal end.
                raise
    return 0


def _declared_server(handler: Handler) -> Server:
    try:
        return handler.manifest.deploy.server
    except ValueError:  # Loading reports it, and --reload then waits for an edit.
        return "platform"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return options.listen(host, port)
    except Fault as error:
        failure = UsageError if error.kind == UsageError.kind else Failure
        raise failure(error.problem, error.fix) from None


def _announce(served: Served, listener: socket.socket) -> None:
    if not (options.is_loopback(listener) or served.key):
        output.note("warning: API_KEY is not set, so anyone who can reach this address can call it.")
    url = options.url(listener)
    output.note(f"Serving {served.handler.name}. Try it at {url}/playground, and stop it with Ctrl-C.")
    output.result(url)
