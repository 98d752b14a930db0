"""Merge a handler's base and adapters into one safetensors model, with its tokenizer and a record of what went in."""

import argparse
from pathlib import Path

from .. import output
from ..bake.folder import bake, find_stack, require_baked, require_new
from ..errors import UsageError
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder for the model")
    parser.add_argument("--model", metavar="MODEL", default="", help="bake [models.MODEL], in place of [model]")
    parser.add_argument("--demo", action="store_true", help="bake the manifest's small stand-in")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: what the handler would run in"
    )
    parser.add_argument(
        "--merge", metavar="ADAPTER", action="append", default=[], help="also merge this attached adapter; repeatable"
    )
    parser.add_argument("--upload", metavar="REPO", help="then upload it to a new repo, or one that has no weights")
    parser.add_argument("--upload-only", action="store_true", help="upload the model that is in DIR already")


def run(args: argparse.Namespace) -> int:
    handler, out = find_handler(args.name), args.out.expanduser().absolute()
    stack = find_stack(handler, args.model)
    if args.upload_only and not args.upload:
        raise UsageError("--upload-only needs a repo.", "Add --upload OWNER/NAME.")
    if args.upload_only:
        require_baked(out)
    else:
        require_new(out, handler)
    target = None
    if args.upload:
        from ..bake.upload import Target  # Only an upload needs the Hub client.

        target = Target(handler, args.upload)  # Refuses now what it would refuse after a long bake.
    if not args.upload_only:
        bake(handler, stack, out, demo=args.demo, dtype=args.dtype, merge=args.merge)
    model = target.upload(out) if target else str(out)
    output.note(f"To start {handler.name} from it, set {stack.prefix}BASE_MODEL={model}")
    output.result(model)
    return 0
