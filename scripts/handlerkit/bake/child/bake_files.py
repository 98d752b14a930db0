"""A baked model's files other than its weights, in a form that transformers 4 and 5 both read correctly.

They start from the originals, since version 4 misreads or refuses some of what version 5 saves.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from common.loading import decoding, sentence_modules
from common.source import TOKENIZER_FILES, Source
from common.sources import PlannedAdapter
from common.stack import Stack

FROM_BASE = ("generation_config.json", "chat_template.*", "LICENSE*", "NOTICE*", "USE_POLICY*")
OF_PROCESSOR = "*processor_config.json"
FROM_TOKENIZER = (*TOKENIZER_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
# What start-up reads beside an adapter's weights.
BESIDE_ADAPTER = (*FROM_TOKENIZER, OF_PROCESSOR, "tokenizer_config.json", "generation_config.json", "config.json")


def write_config(stack: Stack, out: Path) -> None:
    base, loaded = stack.plan.base, stack.model.config
    (out / "generation_config.json").unlink(missing_ok=True)
    _copy(base, base.matching(*FROM_BASE), out)
    _copy_processor(stack, out)
    _copy_sentence_modules(stack, out)
    _write_generation_config(stack, out)
    config = base.read_json("config.json") | {"architectures": [type(stack.model).__name__]}
    original = type(loaded).from_dict(base.read_json("config.json"))
    for key in ("id2label", "label2id", "problem_type"):  # An adapter may have brought another head.
        if getattr(loaded, key, None) != getattr(original, key, None):
            config[key] = getattr(loaded, key)
            config.pop("num_labels", None)
    before = original.get_text_config()
    for key in ("vocab_size", "tie_word_embeddings"):
        value = getattr(loaded.get_text_config(), key, None)
        if value == getattr(before, key, None):
            continue
        config.get("text_config", config)[key] = value
        if key in config or key == "tie_word_embeddings":
            config[key] = value
    dtype = str(stack.model.dtype).removeprefix("torch.")
    _write(out / "config.json", _for_both_versions(config | {"dtype": dtype}, dtype))


def write_tokenizer(stack: Stack, out: Path) -> None:
    source, tokenizer = stack.plan.tokenizer, stack.tokenizer
    _copy(source, source.matching(*FROM_TOKENIZER), out)
    config = source.optional_json("tokenizer_config.json")
    config.pop("auto_map", None)
    if type(tokenizer) is transformers.TokenizersBackend:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # Its name in version 4, which version 5 still knows.
        config |= tokenizer.special_tokens_map | {"model_input_names": ["input_ids", "attention_mask"]}
    else:
        config["tokenizer_class"] = type(tokenizer).__name__
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 takes that key for a table.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if isinstance(tokenizer.chat_template, str):
        _write_templates(stack, config, out)
    elif tokenizer.chat_template:  # Several, by name.
        (out / "chat_template.jinja").unlink(missing_ok=True)
        named = tokenizer.chat_template.items()
        config["chat_template"] = [{"name": name, "template": template} for name, template in named]
    _write(out / "tokenizer_config.json", config)


def copy_adapter(adapter: PlannedAdapter, out: Path) -> None:
    names = adapter.files
    if adapter.source.subfolder:  # Otherwise the others are the base's, and are written already.
        names += adapter.source.matching(*BESIDE_ADAPTER)
    _copy(adapter.source, names, out / adapter.source.subfolder)


def _copy_processor(stack: Stack, out: Path) -> None:
    parts = [part for part in stack.plan.parts if part.matching(OF_PROCESSOR)]
    if parts:
        _copy(parts[-1], parts[-1].matching(OF_PROCESSOR), out)


def _copy_sentence_modules(stack: Stack, out: Path) -> None:
    """How sentence-transformers pools and projects the model's output. Each later module has a folder."""
    part = sentence_modules.last_with_modules(stack.plan.parts)
    if not part:
        return
    configs = part.matching(sentence_modules.MODULES, "sentence_*config.json", "config_sentence_transformers.json")
    _copy(part, configs, out)
    for name in sentence_modules.module_files(part):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(part.fetch([name]) / name, out / name)


def _write_generation_config(stack: Stack, out: Path) -> None:
    """The stack may end a turn at more tokens than its base does, and an adapter may sample otherwise."""
    generation = getattr(stack.model, "generation_config", None)
    if generation is None or generation.eos_token_id is None:
        return
    if "generation_config.json" in stack.plan.base.files:
        table = stack.plan.base.read_json("generation_config.json")
    else:
        table = generation.to_diff_dict()
        table.pop("_from_model_config", None)
    table = {key: value for key, value in table.items() if key not in decoding.UNSET}
    table |= decoding.saved_decoding(stack.plan.parts)
    _write(out / "generation_config.json", table | {"eos_token_id": generation.eos_token_id})


def _write_templates(stack: Stack, tokenizer_config: dict[str, Any], out: Path) -> None:
    """In place of the copies, which may be of different parts of the stack."""
    template = stack.tokenizer.chat_template
    of_processor = decoding.processor_template(stack.plan) or template
    for path in out.glob("chat_template.*"):
        path.unlink()
    tokenizer_config["chat_template"] = template  # Where older versions of transformers look.
    has_processor = any(out.glob(OF_PROCESSOR))
    if of_processor == template or not has_processor:
        (out / "chat_template.jinja").write_text(template, encoding="utf-8")
    else:  # The tokenizer would take a .jinja file for its own.
        _write(out / "chat_template.json", {"chat_template": of_processor})


def _for_both_versions(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = dict(config)
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            config[key] = _for_both_versions(part, dtype)
    if "dtype" in config or "torch_dtype" in config:
        config |= {"dtype": dtype, "torch_dtype": dtype}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:  # Version 4 would silently use its default.
        config["rope_theta"] = rope.pop("rope_theta")
        if rope not in ({}, {"rope_type": "default"}):
            config["rope_scaling"] = rope
    return config


def _copy(source: Source, names: Iterable[str], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        if name.endswith("config.json"):  # Without any byte order mark.
            _write(out / name, source.read_json(name))
        else:
            shutil.copyfile(source.file(name), out / name)


def _write(path: Path, table: dict[str, Any]) -> None:
    path.write_text(json.dumps(table, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
