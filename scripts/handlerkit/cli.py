"""The `handlerkit` command: picks a subcommand, and is the one place that turns exceptions into messages."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from . import __version__, output
from .errors import Failure

_GROUPS = {
    "set up": {
        "init": "make a workspace",
        "new": "add a handler to the workspace, for any model",
        "install": "install what the handlers run on, for this machine",
        "refresh": "update the workspace's common/, keeping local edits",
        "list": "list the handlers",
    },
    "develop": {
        "run": "send requests to a handler on this machine",
        "serve": "host a handler on this machine, with a playground",
        "lock": "lock each handler's packages and pin its models",
        "docs": "generate each handler's ENDPOINT.md",
        "bake": "merge a model stack into one model",
    },
    "verify": {
        "check": "find what would fail on the endpoint",
        "rehearse": "start a handler on the container's packages, and send its examples",
        "build": "write a handler's bundle to a folder",
    },
    "release": {
        "push": "commit bundles to their Hub repos",
        "deploy": "create or update a handler's endpoint, or promote a stage",
        "compare": "send the same requests to two handlers, stages or URLs, and compare the replies",
        "rollback": "return an endpoint to its previous revision",
    },
    "operate": {
        "call": "send requests to an endpoint or URL",
        "status": "show each endpoint's state, price and commit",
        "logs": "print an endpoint's log",
        "pause": "stop an endpoint and its bill",
        "resume": "start a paused endpoint",
        "delete": "delete an endpoint, and leave its repo",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # JSON is UTF-8 whatever the locale.
    try:
        if not arguments or arguments[0] not in COMMANDS:
            _overview().parse_args(arguments[:1])  # Prints help, the version or a usage error, and exits.
        name, *rest = arguments
        # Only the chosen command is imported, which keeps the others' dependencies out of its start-up time.
        command = importlib.import_module(f"{__package__}.commands.{name}")
        parser = argparse.ArgumentParser(prog=f"handlerkit {name}", description=command.__doc__)
        command.configure(parser)
        return int(command.run(parser.parse_intermixed_args(rest)))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the exit would try to flush it again.
        return 1
    except (Failure, ValueError, OSError) as error:  # `common` reports bad input as ValueError.
        if os.environ.get("HANDLERKIT_DEBUG"):
            raise
        output.note(f"error: {error}")
        return error.exit_code if isinstance(error, Failure) else 1
    except KeyboardInterrupt:
        output.note("interrupted")
        return 130


def _overview() -> argparse.ArgumentParser:
    sections = []
    for title, commands in _GROUPS.items():
        lines = [f"  {name:<10}{summary}" for name, summary in commands.items()]
        sections.append("\n".join([f"{title}:", *lines]))
    parser = argparse.ArgumentParser(
        prog="handlerkit",
        description="\n\n".join([sys.modules[__package__].__doc__ or "", *sections]),
        epilog="`handlerkit COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="handlerkit [-h] [--version] COMMAND ...",
    )
    parser.add_argument("--version", action="version", version=f"handlerkit {__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help=argparse.SUPPRESS)
    return parser
