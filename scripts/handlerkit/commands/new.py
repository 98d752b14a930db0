"""Add a working handler to the workspace: for a model of yours, a small chat model, or as a copy of one of ours."""

import argparse
import os

from .. import output
from ..checks import check_handler, describe
from ..checks.model.estimate import count_weights, packages_for
from ..checks.model.own_repo import quiet_hub
from ..common import runtime
from ..container.instances import fitting_instance
from ..deploy.pinning import pin_models
from ..errors import UsageError
from ..workspace import Handler
from ..workspace.baseline import Baseline
from ..workspace.scaffold import new_handler, require_root
from ..workspace.starter import Starter
from ..workspace.tasks import TASK_NAMES, pick_task
from ..workspace.trained import MODULES, find_trained


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the new handler's name, such as my_model")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--model", metavar="ID_OR_FOLDER", help="a model or an adapter: a Hub id, or a trainer's output")
    start.add_argument("--from", dest="original", metavar="HANDLER", help="copy this one, such as teapot")
    parser.add_argument("--task", choices=TASK_NAMES, metavar="TASK", help="overrule the model's files: %(choices)s")


def run(args: argparse.Namespace) -> int:
    if args.task and not args.model:
        raise UsageError("--task says what a model does.", "Name the model with --model.")
    root = require_root()
    recorded = Baseline.read(root)
    starter = None
    if args.model:
        with quiet_hub():
            starter = _choose_starter(args.model, args.task)
    handler = new_handler(root, args.name, args.original, starter=starter)
    output.result(os.path.relpath(handler.folder))
    if recorded and recorded.files != Baseline.packaged().files:
        output.note("warning: common/ is from another build of handlerkit than this handler. Run `handlerkit refresh`.")
    if starter:
        pin_models(handler)
        _report(handler, starter)
    _suggest_steps(handler, starter, demo=bool(args.original))
    return 0


def _choose_starter(named: str, task_name: str | None) -> Starter:
    model = find_trained(named)
    has_modules = MODULES in model.named.files | model.plan.base.files
    task = pick_task(model.config, adapter=model.adapter_config, has_modules=has_modules, chosen=task_name)
    quantized = bool(model.config.get("quantization_config"))
    instance = fitting_instance(count_weights(model.plan.base), quantized=quantized)
    return Starter(model, task, instance, packages_for(model.config))


def _report(handler: Handler, starter: Starter) -> None:
    instance = starter.instance
    output.note(f"Task: {starter.task.name}. Model: {starter.model.plan}.")
    output.note(f"Hardware: {instance.instance_type} {instance.instance_size}, {instance.memory_gb} GB.")
    for finding in check_handler(handler):
        if finding.severity in ("error", "warning"):
            output.note(describe(handler, finding))


def _suggest_steps(handler: Handler, starter: Starter | None, *, demo: bool) -> None:
    steps = []
    if runtime.unmet(handler.manifest.runtime.packages):
        steps.append(f"handlerkit install {handler.name}")
    flags = "--demo --reload" if demo else "--reload"
    steps.append(f"handlerkit serve {handler.name} {flags}")
    if starter and starter.model.named.local:
        steps.append(f"handlerkit push {handler.name} --create --weights")
    output.note("\n  ".join(["Try it with:", *steps]))
