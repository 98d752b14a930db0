"""The manifest's model stack, planned as start-up plans it and judged from configs and headers."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...common import env, keys, vocab
from ...common.manifest import FILENAME, Model
from ...common.source import Source
from ...common.sources import ADAPTER_CONFIG, Plan, PlannedAdapter
from ...errors import Failure
from ..finding import Finding
from ..subject import Subject
from .architecture import model_problems, tokenizer_problems
from .fit import Skeleton
from .headers import Shapes, read_pieces, read_shapes, read_vocab
from .memory import check_memory
from .own_repo import OwnRepo, hub_environ, own_repo, quiet_hub
from .plan import check_access, explain, make_plan

SAFETENSORS = "Save it as safetensors, or load it once with `handlerkit run`."
MISMATCH = "Set BASE_MODEL to the model that it was trained on. If only the names differ, add model.renames."


def check_stack(subject: Subject) -> Iterator[Finding]:
    if not (model := subject.manifest.model):
        return
    try:
        environ = hub_environ(subject)
        with quiet_hub(), own_repo(subject, environ) as own:
            for finding in _findings(subject, model, environ, own):
                texts = (finding.place, finding.problem, finding.fix)
                place, problem, fix = (text.replace(str(own.folder), subject.repo or ".") for text in texts)
                yield replace(finding, place=place, problem=problem, fix=fix)
    except (ValueError, Failure) as error:
        yield explain(subject, error)


def _findings(subject: Subject, model: Model, environ: dict[str, str], own: OwnRepo) -> Iterator[Finding]:
    plan, findings = make_plan(subject, model, environ, own)
    yield from findings
    if plan is None:
        return
    stack = _Stack(subject, model, plan, own, env.read("QUANTIZATION", environ) or model.quantization)
    steps = [check_access(subject, plan, own), stack.check_base(), *map(stack.check_adapter, stack.merged_first())]
    for step in [*steps, stack.check_tokenizer(judged=not findings), stack.check_size()]:
        try:
            yield from step
        except ValueError as error:
            yield explain(subject, error)


@dataclass
class _Stack:
    subject: Subject
    model: Model
    plan: Plan
    own: OwnRepo
    quantization: str
    skeleton: Skeleton | None = None  # The base with the adapters so far. None if its headers were not read.
    certain: bool = True  # No file so far was passed over or refused, so the skeleton's rows are the model's.
    new_embedding: bool = False
    attached_weights: int = 0

    @property
    def bits(self) -> str:
        on_gpu = self.subject.manifest.hardware.accelerator == "gpu"
        return {"auto": "4bit" if on_gpu else "none"}.get(self.quantization, self.quantization)

    def merged_first(self) -> list[PlannedAdapter]:
        return sorted(self.plan.adapters, key=lambda adapter: adapter.merge is False)

    def check_base(self) -> Iterator[Finding]:
        base, place = self.plan.base, str(self.plan.base)
        yield from model_problems(self.subject, base, place, remote_code=False)
        config, files = base.read_json("config.json"), base.weight_files
        merged = [adapter.name for adapter in self.plan.adapters if adapter.merge]
        if merged and (config.get("quantization_config") or self.bits != "none") and not self.model.merge_quantized:
            problem = f"Merging the adapter {merged[0]!r} into a quantised base changes the output."
            yield Finding("error", "stack", FILENAME, problem, "Set merge = false on it, or bake the stack first.")
        if not files[0].endswith(".safetensors"):
            yield Finding("unchecked", "weights", place, f"{files[0]} has no header that can be read.", SAFETENSORS)
            return
        if (shards := re.search(r"-of-(\d+)", files[0])) and len(files) < int(shards[1]):
            raise base.error(f"has {len(files)} of its {int(shards[1])} shards. Add the rest.")
        self.skeleton = skeleton = Skeleton(read_shapes(base, files, self.own), config)
        size = skeleton.text_config.get("vocab_size")
        if skeleton.rows and isinstance(size, int) and size not in skeleton.rows:
            yield Finding.from_message("error", "weights", place, *vocab.row_problems({}, skeleton.rows[0], size))
        if layers := skeleton.missing_layers():
            problem = f"The weights lack {len(layers)} of the layers in config.json, the first being {layers[0]}."
            yield Finding("error", "weights", place, problem, "Use the config that was saved with these weights.")

    def check_adapter(self, adapter: PlannedAdapter) -> Iterator[Finding]:
        source, place = adapter.source, str(adapter.source)
        certain, self.certain = self.certain, False
        config = source.read_json(ADAPTER_CONFIG)
        if option := keys.unsupported(config):
            raise source.error(f"uses {option}, which a stack cannot apply. Merge it with PEFT first.")
        readable = [name for name in adapter.weight_files if name.endswith(".safetensors")]
        for name in sorted(set(adapter.weight_files) - set(readable)):
            yield Finding("unchecked", "adapter", place, f"{name} has no header that can be read.", SAFETENSORS)
        shapes: Shapes = read_shapes(source, readable, self.own)
        if self.skeleton is None or not shapes:
            return
        whole, rows = len(readable) == len(adapter.weight_files), self.skeleton.rows
        if problems := self.skeleton.apply(shapes, config, self.model.renames, whole):
            problem = f"The adapter {adapter.name!r} does not fit the base: it has {'; '.join(problems)}."
            yield Finding("error" if certain else "warning", "adapter", place, problem, MISMATCH)
            return
        if self.skeleton.rows != rows and len(set(self.skeleton.rows)) > 1 and whole:
            embedding, head = self.skeleton.rows
            problem = f"The adapter {adapter.name!r} leaves the embedding with {embedding} rows, the head with {head}."
            yield Finding("error", "adapter", place, problem, "Save it with both in modules_to_save.")
        self.certain = certain and whole
        self.new_embedding |= self.skeleton.replaces_embedding(shapes, self.model.renames)
        self.attached_weights += sum(map(math.prod, shapes.values())) if adapter.merge is False else 0

    def check_tokenizer(self, judged: bool) -> Iterator[Finding]:
        source, place = self.plan.tokenizer, str(self.plan.tokenizer)
        yield from tokenizer_problems(self.subject, source, place)
        tokens, rows = read_vocab(source), self.skeleton.rows if self.skeleton else []
        problems = vocab.row_problems(tokens, rows[0]) if tokens and rows else []
        if not tokens or not rows or (problems and not (self.certain and judged)):
            unread = "the tokenizer's files" if not tokens else "the embedding's rows"
            problem = f"The token ids were not compared with the model, since {unread} could not be read."
            yield Finding("unchecked", "tokenizer", place, problem, "Load it once with `handlerkit run`.")
            return
        is_t5 = self.plan.base.read_json("config.json").get("model_type") in ("t5", "mt5")
        if is_t5 and {"spiece.model", "tokenizer.json"} <= source.files:
            problems += vocab.sentencepiece_problems(read_pieces(source, "spiece.model"), tokens)
        if self.certain and judged and not self.new_embedding:
            problems += _renumbered(tokens, source, self.plan.base)
        yield from (Finding.from_message("error", "tokenizer", place, problem) for problem in problems)

    def check_size(self) -> Iterator[Finding]:
        if self.skeleton is None or self.skeleton.packed:
            reason = "is already quantised" if self.skeleton else "was not read"
            yield Finding("unchecked", "memory", FILENAME, f"Memory was not estimated, since the base {reason}.")
            return
        shapes = dict(self.skeleton.shapes)
        if self.skeleton.tied:
            shapes.pop(self.skeleton.head or "", None)
        yield from check_memory(self.subject.manifest, shapes, self.attached_weights, self.bits)


def _renumbered(tokens: dict[str, int], source: Source, base: Source) -> list[str]:
    """With the base's embedding, a token must keep the id that the base's own tokenizer gives it."""
    original = read_vocab(base) if str(source) != str(base) and base.has_tokenizer else None
    moved = [token for token, index in (original or {}).items() if tokens.get(token, index) != index]
    if not original or not moved:
        return []
    return [
        f"{len(moved):,} token(s) have another id than in the base's tokenizer: {moved[0]!r} is {tokens[moved[0]]}, "
        f"not {original[moved[0]]}. Use the tokenizer that the weights were trained with."
    ]
