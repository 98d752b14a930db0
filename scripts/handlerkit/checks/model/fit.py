"""Whether an adapter's tensors fit a base, judged by names and shapes alone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.loading import keys
from .headers import Shapes
from .parameters import EXPERT_WEIGHT, Misshapen, TargetedParameters

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|shared|wte|word_embeddings|tok_embeddings|embed_in|embeddings)\.weight")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
LAYER = re.compile(r"\.(?:layers|block|h|layer)\.(\d+)\.")
# transformers 5 nests the parts of a model with several towers differently in memory than in its files.
MOVABLE = re.compile(r"(?<![^.])(?:model|language_model|(?<=vision_tower\.)vision_model)\.")
FIRST_LAYER = re.compile(r"((encoder|transformer)\.layer|encoder\.(layers|stages)|h|layers)\.0\.")
TASK_CLASS = re.compile(r"(Classification|QuestionAnswering|ObjectDetection|MultipleChoice|CTC)$")
Config = Mapping[str, Any]

# The architectures whose modules have other names in memory, and so in a new adapter, than in their files.
# A test compares them with the conversion table of transformers 5.18.0.
_NAMES = """
altclip audio-spectrogram-transformer axk2 beit clip_text_model clipseg_text_model cohere_asr conditional_detr
cosmos3_edge cosmos3_omni d_fine deepseek_ocr2 deepseek_v4 deformable_detr deit detr dinov2 dinov2_with_registers emu3
ernie4_5_moe ernie4_5_vl_moe esm exaone_moe gemma4_unified glm5_next glm5_next_text gpt_neox granitemoe
granitemoehybrid granitemoeshared gte hrm_text hunyuan_vl hy_v3 hy_v4 hyperclovax_vision_v2 ijepa inkling_mm_model
jina_embeddings_v3 kimi_k25 kimi_linear laguna lw_detr metaclip_2_text_model mimo_v2_flash minimax_m3_vl nemotron_h
nemotron_h_omni nomic_bert olmo_hybrid paddleocr_vl phimoe pi0 pixio pp_doclayout_v2 pp_doclayout_v3 qianfan_ocr
qwen4_exp_text radio rf_detr rt_detr rt_detr_v2 sam3_tracker sam3_tracker_video sapiens2 segformer siglip2_text_model
siglip_text_model step3p5_vision step3p7 swin t5gemma2_encoder timesfm2_5 tipsv2 tipsv2_dpt tipsv2_text_model
tipsv2_vision_model videomae vit vit_mae vit_msn vivit yolos
"""
RENAMED_TYPES = frozenset(_NAMES.split())


class Skeleton:
    """A model as the names and shapes of its tensors."""

    def __init__(self, shapes: Shapes, config: Config, auto_class: str = "") -> None:
        self.shapes = dict(shapes)
        self._auto_class = auto_class
        self._saved_as = str(config.get("architectures"))
        self.text_config = config.get("text_config") or config
        self.packed = bool(config.get("quantization_config"))  # Then the files' shapes are not the layers'.
        self._towers = any(key.endswith("_config") and key != "quantization_config" for key in config)
        # A checkpoint of the bare model lacks the prefix, such as `transformer.`, of the class with a head.
        self._bare = any(map(FIRST_LAYER.match, shapes))

        embeddings = [key for key in shapes if EMBEDDING.fullmatch(key) and len(shapes[key]) == 2]
        ends = [key for key in shapes if HEAD.fullmatch(key)]
        self.embedding = max(embeddings, key=lambda key: shapes[key][0], default=None)
        self.tied = not ends
        if self.tied and self.embedding:
            ends = ["lm_head.weight"]
            self.shapes["lm_head.weight"] = shapes[self.embedding]
        self.head = ends[0] if ends else None
        self._heads = set(ends)
        self._embeddings = {key for key in embeddings if self.embedding and shapes[key] == shapes[self.embedding]}
        self._per_token: set[str] = set()
        if self.embedding:
            self._per_token = self._heads | self._embeddings

        self.unknown_names = False  # Whether the last adapter named tensors that the files lack.
        self._from_adapters: set[str] = set()
        modules = [key.rpartition(".")[0] for key in self.shapes]
        self._prefixes = sorted({module.partition(".")[0] for module in modules})
        self._modules = {self._neutral(module): module for module in modules}

    @property
    def rows(self) -> list[int]:
        """How many tokens the embedding has, then the head."""
        if self.embedding is None or self.head is None:
            return []
        return [self.shapes[self.embedding][0], self.shapes[self.head][0]]

    def missing_layers(self) -> list[int]:
        count = self.text_config.get("num_hidden_layers")
        matches = [LAYER.search(f".{key}") for key in self.shapes]
        present = {int(match[1]) for match in matches if match}
        if not present or not isinstance(count, int):
            return []
        return sorted(set(range(count)) - present)

    def lacks_classifier(self) -> bool:
        if not self._auto_class.endswith("Classification") or "ZeroShot" in self._auto_class:
            return False
        return "Classification" not in self._saved_as and keys.label_count(self.shapes) is None

    def apply(self, saved: Shapes, config: Config, renames: Mapping[str, str], whole: bool) -> list[str]:
        """Grow as the adapter would, and say what does not fit. `whole` is whether all its files were read."""
        tensors: Shapes = {}
        for saved_key, shape in saved.items():
            key = keys.model_key(saved_key, renames)
            if key.endswith(keys.OLD_TOKEN_ROWS):
                continue
            if not keys.is_original(saved_key):
                tensors[key] = shape
            elif self.tied and self._find(key) in self._per_token:
                self._grow(self._per_token, shape[0])  # The other end keeps the original, which may have grown.
        lora = {key: shape for key, shape in tensors.items() if keys.lora_module(key)}
        token_rows = {key: shape for key, shape in tensors.items() if key.endswith(keys.TOKEN_ROWS)}
        replacing = {key: shape for key, shape in tensors.items() if key not in lora and key not in token_rows}
        parameters = TargetedParameters(self.shapes, config, self._neutral)
        of_parameters = parameters.own(lora)
        of_modules = {key: shape for key, shape in lora.items() if key not in of_parameters}
        if TASK_CLASS.search(self._auto_class):
            self._take_head(replacing)

        unused = [key for key in replacing if self._find(key) is None]
        unused += [key for key in of_modules if self._adapted_module(key) is None]
        misshapen = self._replace(replacing, config)  # First, since a LoRA may cover the rows that these add.
        misshapen += self._lora_misfits(of_modules, config) + parameters.misfits(of_parameters)
        missing: set[str] = set()
        self.unknown_names = bool(unused)
        if not unused:  # Under other names, each tensor would be reported twice.
            missing.update(_missing_halves(lora), self._missing_targets(lora, config), parameters.missing(lora))
            if whole:
                missing.update(self._missing_ends(tensors, config))
        return keys.key_problems(missing, unused, misshapen) or self._write_rows(token_rows, config)

    def replaces_embedding(self, saved: Shapes, renames: Mapping[str, str]) -> bool:
        tensors = [keys.model_key(key, renames).replace(keys.TOKEN_ROWS, ".weight") for key in saved]
        return any(self._find(key) in self._per_token for key in tensors)

    def _take_head(self, tensors: Shapes) -> None:
        """The first adapter with a head sets its size, whatever the base has."""
        for key, shape in tensors.items():
            if keys.is_head(key) and key not in self._per_token | self._from_adapters:
                module = key.rpartition(".")[0]
                self._modules[self._neutral(module)] = module
                self.shapes[key] = shape
                self._from_adapters.add(key)

    def _neutral(self, module: str) -> str:
        """A name that is the same in the files and in memory."""
        module = f".{module}".replace(".block_sparse_moe.", ".mlp.")[1:]
        if not self._towers:
            return module
        return MOVABLE.sub("", f"{module}.").rstrip(".")

    def _module(self, name: str) -> str | None:
        """The base's name for a module that an adapter names."""
        candidates = [name]
        if self._bare:
            candidates.append(name.partition(".")[2])
        elif self._auto_class.endswith("Model"):  # The other way round: the files have a prefix that the model lacks.
            candidates += [f"{prefix}.{name}" for prefix in self._prefixes]
        for candidate in map(self._neutral, candidates):
            if candidate in self._modules:
                return self._modules[candidate]
        return None

    def _adapted_module(self, lora_key: str) -> str | None:
        return self._module(keys.lora_module(lora_key) or "")

    def _find(self, key: str) -> str | None:
        """The base's name for a tensor that an adapter names."""
        module, _, attribute = key.rpartition(".")
        found = f"{self._module(module)}.{attribute}"
        if found in self.shapes:
            return found
        if self.embedding == "shared.weight" and EMBEDDING.fullmatch(key):
            return self.embedding  # T5 stores its encoder's and decoder's embedding once.
        return None

    def _replace(self, tensors: Shapes, config: Config) -> list[Misshapen]:
        misshapen = []
        for key, shape in tensors.items():
            found = self._find(key)
            if found is None:
                continue
            if found in self._per_token and shape[1:] == self.shapes[found][1:]:
                self._grow(self._replaced_along_with(found, config), shape[0])
            elif shape != self.shapes[found] and not self.packed:
                misshapen.append((key, shape, self.shapes[found]))
        return misshapen

    def _replaced_along_with(self, key: str, config: Config) -> set[str]:
        # PEFT trains a copy of each of `modules_to_save`, which leaves a module tied to it as it was.
        tie_was_cut = keys.is_inside(key, _saved_modules(config)) and not config.get("ensure_weight_tying")
        if self.tied and not tie_was_cut:
            return self._per_token
        return self._heads if key in self._heads else self._embeddings

    def _write_rows(self, saved: Shapes, config: Config) -> list[str]:
        """Grow as `trainable_token_indices` would, and say what does not fit."""
        listed = keys.token_indices(config, self.shapes, self._embeddings)
        given = {self._find(key.replace(keys.TOKEN_ROWS, ".weight")) or key: shape for key, shape in saved.items()}
        tied = self._per_token if self.tied else set()
        missing, misshapen = [], []
        for key, indices in listed.items():
            rows, *width = self.shapes[key]
            if key not in given:
                if not any(listed.get(twin) == indices for twin in tied & given.keys()):
                    missing.append(key.removesuffix(".weight") + keys.TOKEN_ROWS)
            elif given[key] != (len(indices), *width):
                misshapen.append((key, given[key], (len(indices), *width)))
            else:
                self._grow({key, *tied}, keys.rows_with_tokens(key, rows, indices))
        unused = given.keys() - listed.keys()
        if listed:
            unused -= tied
        return keys.key_problems(missing, unused, misshapen)

    def _grow(self, ends: set[str], rows: int) -> None:
        for key in ends:
            old_rows, *rest = self.shapes[key]
            self.shapes[key] = (max(rows, old_rows), *rest)

    def _lora_misfits(self, lora: Shapes, config: Config) -> list[Misshapen]:
        misshapen = []
        for key, shape in lora.items():
            needed = self._lora_shape(key, shape, config)
            if shape != needed:
                misshapen.append((key, shape, needed))
        return misshapen

    def _lora_shape(self, key: str, shape: tuple[int, ...], config: Config) -> tuple[int, ...]:
        """The shape that a LoRA tensor must have; its own where that cannot be told."""
        part = key.partition(".lora_")[2]
        weight = f"{self._adapted_module(key)}.weight"
        if self.packed or len(shape) != 2 or len(self.shapes.get(weight, ())) != 2:
            return shape
        per_token = weight in self._per_token
        outputs, inputs = self.shapes[weight]
        if part.startswith("embedding_") or (config.get("fan_in_fan_out") and not per_token):
            inputs, outputs = outputs, inputs

        # One that covers fewer tokens leaves the rest alone.
        if per_token and part == "embedding_A":
            inputs = min(inputs, shape[1])
        if per_token and part == "B.weight":
            outputs = min(outputs, shape[0])

        if part in ("A.weight", "embedding_A"):
            return (_rank(config, found=shape[0]), inputs)
        return (outputs, _rank(config, found=shape[1]))

    def _missing_targets(self, lora: Shapes, config: Config) -> Iterator[str]:
        """The layers' modules that `target_modules` lists, and for which there is no LoRA."""
        targets = config.get("target_modules")
        if not isinstance(targets, list) or any(config.get(option) for option in keys.SELECTS_LAYERS):
            return
        adapted = {self._adapted_module(key) for key in lora}
        for module in set(self._modules.values()) - adapted:
            targeted = module.rpartition(".")[2] in targets and LAYER.search(f".{module}")
            if config.get("target_parameters") and EXPERT_WEIGHT.fullmatch(f"{module}.weight"):
                continue
            if targeted and not keys.is_inside(f"{module}.weight", _saved_modules(config)):
                yield f"{module}.lora_A.weight"

    def _missing_ends(self, tensors: Shapes, config: Config) -> Iterator[str]:
        given = {self._find(key) for key in tensors}
        for end in (self.embedding, self.head):
            if end and end not in given and keys.is_inside(end, _saved_modules(config)):
                yield end


def _missing_halves(lora: Shapes) -> Iterator[str]:
    """Each A needs its B, and each B its A."""
    for key in lora:
        for half, other in (("_A", "_B"), ("_B", "_A")):
            twin = re.sub(rf"(\.lora(?:_embedding)?){half}(?=\.weight$|$)", rf"\1{other}", key)
            if twin not in lora:
                yield twin


def _rank(config: Config, found: int) -> int:
    if config.get("rank_pattern"):
        return found
    rank: int = config.get("r", found)
    return rank


def _saved_modules(config: Config) -> list[str]:
    return config.get("modules_to_save") or []


def renames_modules(config: Mapping[str, Any]) -> bool:
    """Whether config.json is of one of the RENAMED_TYPES, or has one as a part."""
    parts = [part for part in config.values() if isinstance(part, dict)]
    return any(str(part.get("model_type")) in RENAMED_TYPES for part in (config, *parts))
