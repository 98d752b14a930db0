"""The manifest's model stacks, each planned as start-up plans it and judged from configs and headers."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...common import vocab
from ...common.errors import Fault
from ...common.loading import decoding, keys, precision, sentence_modules
from ...common.manifest import FILENAME, Model
from ...common.model_variables import worded_for
from ...common.source import MISSING_FILE, Source
from ...common.sources import ADAPTER_CONFIG, Plan, PlannedAdapter, no_tokenizer
from ...errors import Failure
from ...workspace import shipped
from ...workspace.tasks import CHAT, FEATURES, pick_task, require_runnable_modules
from ..finding import Finding
from ..subject import Subject
from .architecture import model_problems, tokenizer_problems
from .fit import Skeleton, renames_modules
from .headers import Shapes, read_pieces, read_shapes, read_vocab
from .memory import Footprint, check_memory, footprint
from .own_repo import OwnRepo, hub_environ, own_repo, quiet_hub
from .parameters import adapted_parameters
from .plan import check_access, check_pins, explain, make_plan

SAFETENSORS = "Save it as safetensors, or load it once with `handlerkit run`."
# The classes that have no head over the vocabulary.
HEADLESS = re.compile(r"((?<!Head)Model|Classification|QuestionAnswering)$")


def check_stack(subject: Subject) -> Iterator[Finding]:
    if not subject.manifest.stacks:
        return
    try:
        environ, findings = _with_settings(subject, hub_environ(subject))
        yield from findings
        with quiet_hub(), own_repo(subject, environ) as own:
            for finding in _check_all(subject, environ, own):
                place, problem, fix = map(own.named_in, (finding.place, finding.problem, finding.fix))
                yield replace(finding, place=place, problem=problem, fix=fix)
    except (ValueError, Failure) as error:
        yield explain(subject, error)


def _with_settings(subject: Subject, environ: dict[str, str]) -> tuple[dict[str, str], list[Finding]]:
    """The variables after the handler's settings are applied. QUANTIZATION counts only if it is a setting."""
    ignored = {"QUANTIZATION": ""}
    try:
        return environ | ignored | shipped.stack_variables(subject.bundle, environ), []
    except Fault as error:  # It may be this machine's alone: the endpoint has other packages, and its secrets.
        problem = f"The stack was planned from the variables alone, since the settings were not read. {error.problem}"
        return environ | ignored, [Finding("unchecked", "settings", "handler.py", problem, error.fix)]


def _check_all(subject: Subject, environ: dict[str, str], own: OwnRepo) -> Iterator[Finding]:
    footprints: list[Footprint] = []
    for model in subject.manifest.stacks:
        its_environ = environ if model.is_main else environ | {"QUANTIZATION": ""}
        for finding in _check_one(subject, model, its_environ, own, footprints):
            problem, fix = worded_for(model, finding.problem, finding.fix)
            yield replace(finding, problem=problem, fix=fix)
    yield from check_pins(subject, own)
    yield from check_memory(subject.manifest, footprints)


def _check_one(
    subject: Subject, model: Model, environ: dict[str, str], own: OwnRepo, footprints: list[Footprint]
) -> Iterator[Finding]:
    """Its size is added to `footprints`, if that can be told."""
    plan, obstacles = make_plan(subject, model, environ, own)
    yield from obstacles
    steps = [check_access(subject, model, plan, environ, own)]
    if plan:
        stack = _Stack(subject, model, plan, own, whole_plan=not obstacles)
        steps += [*stack.steps(), stack.measure(footprints)]
    for step in steps:
        try:
            yield from step
        except ValueError as error:
            yield explain(subject, error)


class _Stack:
    def __init__(self, subject: Subject, model: Model, plan: Plan, own: OwnRepo, *, whole_plan: bool) -> None:
        self.subject, self.model, self.plan, self.own = subject, model, plan, own
        self.whole_plan = whole_plan  # False if the parts in the handler's own repo are left out.
        self.config = plan.base.read_json("config.json")
        self.on_gpu = subject.manifest.hardware.accelerator == "gpu"
        self.bits = precision.requested_bits(model, plan, on_gpu=self.on_gpu)
        self.skeleton: Skeleton | None = None  # The base with the adapters so far. None if its headers were not read.
        self.base_rows: list[int] = []
        self.certain = True  # No file so far was skipped or refused, so the skeleton's rows are the model's.
        self.new_embedding = False
        self.attached_weights = 0
        self.attached_parameters: dict[str, set[str]] = {}

    def steps(self) -> list[Iterator[Finding]]:
        """Generators, so that they run in order, and an error ends only the step that raised it."""
        merged_first = sorted(self.plan.adapters, key=lambda adapter: adapter.merge is False)
        adapters = map(self.check_adapter, merged_first)
        whole_stack = [self.check_head(), self.check_grown_rows(), self.check_tokenizer()]
        return [self.check_architecture(), self.check_class(), self.check_base(), *adapters, *whole_stack]

    def check_architecture(self) -> Iterator[Finding]:
        yield from model_problems(self.subject, self.plan.base, str(self.plan.base), remote_code=False)
        precision.adapters_to_merge(self.model, self.plan, self.bits)  # Raises if the base rules a merge out.
        require_runnable_modules(self.plan, self.model.task)

    def check_class(self) -> Iterator[Finding]:
        """`auto_class` is a chat model's by default, which is easy to forget for an embedder beside one."""
        if self.model.auto_class != Model().auto_class or self.model.ignore_keys:
            return
        try:
            task = pick_task(self.config, adapter={}, has_modules=False)
        except Failure:
            return  # Its config does not say what it is.
        if task.name == CHAT:
            return
        may_be_tied = task.name == FEATURES and sentence_modules.MODULES not in self.plan.base.files
        problem = f"model.auto_class is {self.model.auto_class}, but {self.plan.base} was saved for {task.name}."
        fix = f'Set model.auto_class = "{task.auto_class}".'
        yield Finding("warning" if may_be_tied else "error", "weights", FILENAME, problem, fix)

    def check_base(self) -> Iterator[Finding]:
        base, place = self.plan.base, str(self.plan.base)
        files = base.weight_files
        if not files[0].endswith(".safetensors"):
            yield Finding("unchecked", "weights", place, f"{files[0]} has no header that can be read.", SAFETENSORS)
            return
        total = re.search(r"-of-(\d+)", files[0])
        if total and len(files) < int(total[1]):
            raise base.error(f"has {len(files)} of its {int(total[1])} shards.", "Add the rest.", kind=MISSING_FILE)
        self.skeleton = Skeleton(read_shapes(base, files, self.own.placeholders), self.config, self.model.auto_class)
        self.base_rows = self.skeleton.rows

        size = self.skeleton.text_config.get("vocab_size")
        if self.base_rows and isinstance(size, int) and size not in self.base_rows:
            for fault in vocab.row_faults({}, self.base_rows[0], size):
                yield Finding.of("error", "weights", place, fault)
        layers = self.skeleton.missing_layers()
        if layers:
            problem = f"The weights lack {len(layers)} of the layers in config.json, the first being {layers[0]}."
            yield Finding("error", "weights", place, problem, "Use the config that was saved with these weights.")

    def check_adapter(self, adapter: PlannedAdapter) -> Iterator[Finding]:
        source, place = adapter.source, str(adapter.source)
        was_certain = self.certain
        self.certain = False  # Until this adapter has been applied.
        config = source.read_json(ADAPTER_CONFIG)
        keys.require_supported(source, config)

        readable = [name for name in adapter.weight_files if name.endswith(".safetensors")]
        unreadable = sorted(set(adapter.weight_files) - set(readable))
        for name in unreadable:
            yield Finding("unchecked", "adapter", place, f"{name} has no header that can be read.", SAFETENSORS)
        shapes: Shapes = {}
        for name in readable:
            in_file = read_shapes(source, [name], self.own.placeholders)
            keys.require_tensors(source, name, in_file)
            shapes |= in_file
        self._require_startable(adapter, config, shapes)
        if self.skeleton is None or not shapes:
            return

        problems = self.skeleton.apply(shapes, config, self.model.renames, whole=not unreadable)
        if self.skeleton.unknown_names and renames_modules(self.config):
            problem = f"The adapter {adapter.name!r} was not compared with the base, which is renamed as it loads."
            yield Finding("unchecked", "adapter", place, problem, "Load it once with `handlerkit run`.")
            return
        if problems:
            problem = f"The adapter {adapter.name!r} does not fit the base: it has {'; '.join(problems)}."
            yield Finding("error" if was_certain else "warning", "adapter", place, problem, keys.MISMATCH_FIX)
            return
        self.certain = was_certain and not unreadable
        if self.skeleton.replaces_embedding(shapes, self.model.renames):
            self.new_embedding = True
        if self._stays_attached(adapter):
            self.attached_weights += sum(math.prod(shape) for shape in shapes.values())

    def _require_startable(self, adapter: PlannedAdapter, config: dict[str, Any], shapes: Shapes) -> None:
        """What start-up asks of an adapter, whatever the base."""
        decoding.listed_end_ids(adapter.source)
        decoding.own_template(adapter.source)
        if any(map(keys.PER_EXPERT.fullmatch, shapes)):
            keys.require_plain_experts(adapter.source, config)
        if self._stays_attached(adapter):
            self.attached_parameters[adapter.name] = adapted_parameters(shapes, config)
            keys.require_same_parameters(self.attached_parameters)

    def _stays_attached(self, adapter: PlannedAdapter) -> bool:
        if adapter.merge is None:
            return self.bits != "none" or precision.is_saved_quantized(self.plan)
        return not adapter.merge

    def check_head(self) -> Iterator[Finding]:
        if self.skeleton is None or not self.certain or not self.whole_plan or not self.skeleton.lacks_classifier():
            return
        problem = f"Neither the base nor an adapter has the head that {self.model.auto_class} needs."
        fix = "Use a fine-tuned model, save the adapter with its head in modules_to_save, or change model.auto_class."
        yield Finding("error", "weights", str(self.plan.base), problem, fix)

    def check_grown_rows(self) -> Iterator[Finding]:
        if self.skeleton is None or not self.base_rows or not self.certain or HEADLESS.search(self.model.auto_class):
            return
        try:
            keys.require_trained_rows(self.base_rows, self.skeleton.rows)
        except Fault as error:  # An adapter that was left out might grow the other end.
            yield Finding.of("error" if self.whole_plan else "warning", "adapter", FILENAME, error)

    def check_tokenizer(self) -> Iterator[Finding]:
        source, place = self.plan.tokenizer, str(self.plan.tokenizer)
        decoding.require_one_template(self.plan)
        if not source.has_tokenizer:
            if self.skeleton and self.skeleton.embedding:
                raise no_tokenizer(source)
            return
        yield from tokenizer_problems(self.subject, source, place)
        if self.model.auto_class.endswith("CTC"):
            return  # It reads no tokens, and its tokenizer may have more than it writes.
        tokens = read_vocab(source)
        if not tokens:
            yield _ids_not_compared(place, "the tokenizer's files")
            return
        if self.skeleton is None or not self.skeleton.rows:
            yield _ids_not_compared(place, "the embedding's rows")
            return
        rows_are_final = self.certain and self.whole_plan
        faults = vocab.row_faults(tokens, self.skeleton.rows[0])
        if faults and not rows_are_final:
            yield _ids_not_compared(place, "the embedding's rows")
            return
        is_t5 = self.config.get("model_type") in ("t5", "mt5")
        if is_t5 and {"spiece.model", "tokenizer.json"} <= source.files:
            faults += vocab.sentencepiece_faults(read_pieces(source, "spiece.model"), tokens)
        if rows_are_final and not self.new_embedding:
            faults += _renumbering_faults(tokens, source, self.plan.base)
        for fault in faults:
            yield Finding.of("error", "tokenizer", place, fault)

    def measure(self, footprints: list[Footprint]) -> Iterator[Finding]:
        if self.skeleton is None or self.skeleton.packed:
            reason = "is already quantised" if self.skeleton else "was not read"
            yield Finding("unchecked", "memory", FILENAME, f"Memory was not estimated, since the base {reason}.")
            return
        shapes = dict(self.skeleton.shapes)
        if self.skeleton.tied and self.skeleton.head:
            del shapes[self.skeleton.head]
        size = footprint(self.model, shapes, self.attached_weights, self.bits, self.config, on_gpu=self.on_gpu)
        footprints.append(size)


def _ids_not_compared(place: str, unread: str) -> Finding:
    problem = f"The token ids were not compared with the model, since {unread} could not be read."
    return Finding("unchecked", "tokenizer", place, problem, "Load it once with `handlerkit run`.")


def _renumbering_faults(tokens: dict[str, int], source: Source, base: Source) -> list[Fault]:
    """With the base's embedding, a token must keep the id that the base's own tokenizer gives it."""
    if str(source) == str(base) or not base.has_tokenizer:
        return []
    original = read_vocab(base) or {}
    moved = [token for token, index in original.items() if token in tokens and tokens[token] != index]
    if not moved:
        return []
    problem = (
        f"{len(moved):,} token(s) have another id than in the base's tokenizer: {moved[0]!r} is {tokens[moved[0]]}, "
        f"not {original[moved[0]]}."
    )
    return [Fault(problem, "Use the tokenizer that the weights were trained with.", kind="renumbered-tokens")]
