"""Whether an adapter's tensors fit a base, judged by names and shapes alone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...common import keys
from .headers import Shapes

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|shared|wte|word_embeddings|tok_embeddings|embed_in|embeddings)\.weight")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
LAYER = re.compile(r"\.(?:layers|block|h|layer)\.(\d+)\.")
# transformers 5 nests the parts of a model with several towers differently in memory than in its files.
MOVABLE = re.compile(r"(?<![^.])(?:model|language_model|(?<=vision_tower\.)vision_model)\.")
SELECTS_LAYERS = ("layers_to_transform", "exclude_modules")
Misshapen = tuple[str, tuple[int, ...], tuple[int, ...]]


class Skeleton:
    """A model as the names and shapes of its tensors."""

    def __init__(self, shapes: Shapes, config: Mapping[str, Any]) -> None:
        self.shapes = dict(shapes)
        self.text_config = config.get("text_config") or config
        self.packed = bool(config.get("quantization_config"))  # Then the files' shapes are not the layers'.
        self._towers = any(key.endswith("_config") and key != "quantization_config" for key in config)
        # A checkpoint of the bare model lacks the prefix, such as `transformer.`, of the class with a head.
        self._bare = any(key.startswith(("h.0.", "layers.0.", "encoder.layer.0.")) for key in shapes)
        embeddings = [key for key in shapes if EMBEDDING.fullmatch(key) and len(shapes[key]) == 2]
        self.embedding = max(embeddings, key=lambda key: shapes[key][0], default=None)
        self.head = next(filter(HEAD.fullmatch, shapes), None)
        self.tied = self.head is None
        if self.embedding and self.head is None:
            self.head = "lm_head.weight"
            self.shapes[self.head] = shapes[self.embedding]
        self._per_token = {key for key in self.shapes if HEAD.fullmatch(key)}
        self._per_token |= {key for key in embeddings if shapes[key] == shapes[self.embedding or key]}
        self._modules = {self._neutral(key.rpartition(".")[0]): key.rpartition(".")[0] for key in self.shapes}

    @property
    def rows(self) -> list[int]:
        """How many tokens the embedding has, then the head."""
        return [self.shapes[key][0] for key in (self.embedding, self.head) if key and self.embedding]

    def missing_layers(self) -> list[int]:
        count = self.text_config.get("num_hidden_layers")
        present = {int(match[1]) for key in self.shapes if (match := LAYER.search(f".{key}"))}
        return sorted(set(range(count)) - present) if present and isinstance(count, int) else []

    def apply(self, saved: Shapes, config: Mapping[str, Any], renames: Mapping[str, str], whole: bool) -> list[str]:
        """Grow as the adapter would, and say what does not fit. `whole` is whether all its files were read."""
        tensors = {keys.model_key(key, renames): shape for key, shape in saved.items() if "original_module" not in key}
        lora = {key: shape for key, shape in tensors.items() if keys.lora_module(key)}
        unused: list[str] = []
        misshapen: list[Misshapen] = []
        for key in tensors.keys() - lora.keys():
            if (found := self._find(key)) is None:
                unused.append(key)
            elif found in self._per_token and tensors[key][1:] == self.shapes[found][1:]:
                self._grow(found, tensors[key][0], config)
            elif tensors[key] != self.shapes[found] and not self.packed:
                misshapen.append((key, tensors[key], self.shapes[found]))
        for key, shape in lora.items():
            if (module := self._module(keys.lora_module(key) or "")) is None:
                unused.append(key)
            elif (needed := self._lora_shape(key, shape, f"{module}.weight", config)) != shape:
                misshapen.append((key, shape, needed))
        missing = set(self._missing(tensors, config, whole)) if not unused else set()
        return keys.key_problems(missing, unused, misshapen)

    def replaces_embedding(self, saved: Shapes, renames: Mapping[str, str]) -> bool:
        return any(self._find(keys.model_key(key, renames)) in self._per_token for key in saved)

    def _neutral(self, module: str) -> str:
        return MOVABLE.sub("", f"{module}.").rstrip(".") if self._towers else module

    def _module(self, name: str) -> str | None:
        candidates = [name, name.partition(".")[2]] if self._bare else [name]
        return next((self._modules[each] for each in map(self._neutral, candidates) if each in self._modules), None)

    def _find(self, key: str) -> str | None:
        module, _, attribute = key.rpartition(".")
        found = f"{self._module(module)}.{attribute}"
        if found not in self.shapes and self.embedding == "shared.weight" and EMBEDDING.fullmatch(key):
            return self.embedding  # T5 stores its encoder's and decoder's embedding once.
        return found if found in self.shapes else None

    def _grow(self, key: str, rows: int, config: Mapping[str, Any]) -> None:
        # PEFT trains a copy of each of `modules_to_save`, which leaves a module tied to it as it was.
        copied = any(f".{name}." in f".{key}" for name in config.get("modules_to_save") or ())
        together = self.tied and (not copied or config.get("ensure_weight_tying"))
        ends = [each for each in self._per_token if together or bool(HEAD.fullmatch(each)) == bool(HEAD.fullmatch(key))]
        for each in ends:
            self.shapes[each] = (max(rows, self.shapes[each][0]), *self.shapes[each][1:])

    def _lora_shape(self, key: str, shape: tuple[int, ...], weight: str, config: Mapping[str, Any]) -> tuple[int, ...]:
        """The shape that a LoRA tensor must have; its own where that cannot be told."""
        part = key.partition(".lora_")[2]
        if self.packed or len(shape) != 2 or len(self.shapes.get(weight, ())) != 2:
            return shape
        outputs, inputs = self.shapes[weight]
        if part.startswith("embedding_") or (config.get("fan_in_fan_out") and weight not in self._per_token):
            inputs, outputs = outputs, inputs
        down = part in ("A.weight", "embedding_A")
        rank, size = shape if down else reversed(shape)
        needed = inputs if down else outputs
        if weight in self._per_token and part in ("embedding_A", "B.weight"):
            needed = min(size, needed)  # One that covers fewer tokens leaves the rest alone.
        rank = rank if config.get("rank_pattern") else config.get("r", rank)
        return (rank, needed) if down else (needed, rank)

    def _missing(self, tensors: Shapes, config: Mapping[str, Any], whole: bool) -> Iterator[str]:
        for key in tensors:
            for one, other in (("_A", "_B"), ("_B", "_A")):
                twin = re.sub(rf"(\.lora(?:_embedding)?){one}(?=\.weight$|$)", rf"\1{other}", key)
                if twin not in tensors:
                    yield twin
        adapted = {self._module(module) for key in tensors if (module := keys.lora_module(key))}
        targets, saved = config.get("target_modules"), config.get("modules_to_save") or ()
        if isinstance(targets, list) and not any(config.get(option) for option in SELECTS_LAYERS):
            for module in set(self._modules.values()) - adapted:
                inside_saved = any(f".{name}." in f".{module}." for name in saved)
                if module.rpartition(".")[2] in targets and LAYER.search(f".{module}") and not inside_saved:
                    yield f"{module}.lora_A.weight"
        given = {self._find(key) for key in tensors}
        for end in (self.embedding, self.head) if whole else ():
            if end and end not in given and any(f".{name}." in f".{end}" for name in saved):
                yield end
