"""Add a working handler to the workspace: for a model of yours, a small chat model, or as a copy of one of ours."""

import argparse
import os

from .. import output
from ..checks import check_handler, describe
from ..checks.model.headers import read_shapes
from ..checks.model.memory import count_weights, float_bits
from ..checks.model.needs import packages_for
from ..checks.model.own_repo import quiet_hub
from ..checks.model.pinning import pin_models
from ..common.hosting import runtime
from ..common.loading import keys, sentence_modules
from ..common.manifest import Model
from ..common.sources import has_adapter_beside
from ..container.instances import Instance, fitting_instance
from ..errors import UsageError
from ..workspace import Handler, sampling_defaults
from ..workspace.baseline import Baseline, require_current
from ..workspace.scaffold import new_handler, require_root
from ..workspace.starter import Starter
from ..workspace.tasks import (
    CHAT,
    CLASSIFY,
    RANK,
    SUMMARIZE,
    TASK_NAMES,
    TEXT_TO_TEXT,
    TRANSLATE,
    Task,
    is_reranker,
    is_summarizer,
    pick_task,
    require_runnable_modules,
)
from ..workspace.trained import Trained, attach_all, find_trained


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the new handler's name, such as my_model")
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--model",
        metavar="ID_OR_FOLDER",
        action="append",
        help="a model or an adapter: a Hub id, or a trainer's output; repeat it for several adapters of one base",
    )
    start.add_argument("--from", dest="original", metavar="HANDLER", help="copy this one, such as teapot")
    parser.add_argument("--task", choices=TASK_NAMES, metavar="TASK", help="overrule the model's files: %(choices)s")
    parser.add_argument(
        "--adapter",
        choices=["apply", "merged"],
        help="for an adapter that lies beside a model's weights: apply it, or take it to be merged into them already",
    )


def run(args: argparse.Namespace) -> int:
    if args.task and not args.model:
        raise UsageError("--task says what a model does.", "Name the model with --model.")
    if args.adapter and not args.model:
        raise UsageError("--adapter describes a model's files.", "Name the model with --model.")
    root = require_root()
    require_current(Handler(root / "handlers" / args.name))
    recorded = Baseline.read(root)
    starter = None
    if args.model:
        with quiet_hub():
            starter = _choose_starter(args.model, args.task, args.adapter)
    handler = new_handler(root, args.name, args.original, starter=starter)
    output.result(os.path.relpath(handler.folder))
    if recorded and recorded.files != Baseline.packaged().files:
        output.note("warning: common/ is from another build of handlerkit than this handler. Run `handlerkit refresh`.")
    for line in pin_models(handler):
        output.note(f"{handler.name}: {line}")
    if starter:
        _report(handler, starter)
    _suggest_steps(handler, starter, demo=bool(args.original))
    return 0


def _choose_starter(named: list[str], task_name: str | None, beside: str | None) -> Starter:
    models = [_settle_adapter_beside(find_trained(text), beside) for text in named]
    model = models[0] if len(models) == 1 else attach_all(models)
    tasks = [_task_of(each, task_name) for each in models]
    for each, task in zip(models, tasks, strict=True):
        if len(models) > 1 and task.name != CHAT:
            problem = f"{each.named[0]} is for {task.name}, and only a chat request can choose among adapters."
            raise UsageError(problem, "Give each adapter a handler of its own.")
    task = tasks[0]
    defaults = sampling_defaults.of_plan(model.plan) if task.name == CHAT else {}
    return Starter(model, task, _instance_for(model, task), packages_for(model.config), defaults)


def _settle_adapter_beside(model: Trained, choice: str | None) -> Trained:
    base = model.plan.base
    if not has_adapter_beside(base):
        return model
    if choice is None:
        raise UsageError(
            f"{base} holds both a whole model and an adapter, which may or may not be merged into it.",
            "Add `--adapter apply` to put it on top, as transformers does, "
            "or `--adapter merged` if the weights hold it already.",
        )
    if choice == "apply":
        return model.with_adapter_beside_applied()
    return model


def _task_of(model: Trained, chosen: str | None) -> Task:
    with_modules = sentence_modules.last_with_modules(model.plan.parts)
    task = pick_task(model.config, adapter=model.adapter_config, has_modules=bool(with_modules), chosen=chosen)
    if not chosen and task.name == CLASSIFY and _label_count(model) == 1:
        if is_reranker(model.plan):
            return _task_of(model, RANK)
        output.note(f"It gives one score for a text. If it ranks documents for a query, add `--task {RANK}`.")
    if not chosen and task.name in (TRANSLATE, TEXT_TO_TEXT) and is_summarizer(model.plan):
        return _task_of(model, SUMMARIZE)
    if not chosen and task.name == TEXT_TO_TEXT:
        output.note(
            f"It takes each text as a whole prompt. For `InferenceClient.{SUMMARIZE}`, add `--task {SUMMARIZE}`."
        )
    require_runnable_modules(model.plan, task.name)
    return task


def _label_count(model: Trained) -> int:
    """An adapter may bring a head of its own."""
    for adapter in reversed(model.plan.adapters):
        names = [name for name in adapter.weight_files if name.endswith(".safetensors")]
        shapes = read_shapes(adapter.source, names, {})
        count = keys.label_count({keys.model_key(key, {}): shape for key, shape in shapes.items()})
        if count:
            return count
    return len(model.config.get("id2label") or ())


def _instance_for(model: Trained, task: Task) -> Instance:
    quantized = bool(model.config.get("quantization_config"))
    gpu_bits = float_bits(Model(auto_class=task.auto_class), model.config, on_gpu=True)
    return fitting_instance(count_weights(model.plan.base), quantized=quantized, gpu_bits=gpu_bits)


def _report(handler: Handler, starter: Starter) -> None:
    instance = starter.instance
    output.note(f"Task: {starter.task.name}. Model: {starter.model.plan}.")
    output.note(f"Hardware: {instance.instance_type} {instance.instance_size}, {instance.memory_gb} GB.")
    if starter.task.name == CHAT:
        _report_sampling(starter)
    for finding in check_handler(handler):
        if finding.severity in ("error", "warning"):
            output.note(describe(handler, finding))


def _report_sampling(starter: Starter) -> None:
    if starter.defaults:
        values = ", ".join(f"{name} = {value}" for name, value in starter.defaults.items())
        output.note(f"Defaults in interface.py, from the model's generation_config.json: {values}.")
    others = sampling_defaults.not_applied(starter.model.plan)
    if others:
        problem = f"The model's generation_config.json also sets {', '.join(others)}, which a request has no field for."
        output.note(f"warning: {problem} Replies may differ from those of transformers.")


def _suggest_steps(handler: Handler, starter: Starter | None, *, demo: bool) -> None:
    steps = []
    if runtime.unmet(handler.manifest.runtime.packages):
        steps.append(f"handlerkit install {handler.name}")
    flags = "--demo --reload" if demo else "--reload"
    steps.append(f"handlerkit serve {handler.name} {flags}")
    if starter and starter.model.has_folders:
        steps.append(f"handlerkit push {handler.name} --create --weights")
    output.note("\n  ".join(["Try it with:", *steps]))
