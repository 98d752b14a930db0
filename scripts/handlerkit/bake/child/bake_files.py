"""A baked model's files other than its weights, in a form that transformers 4 and 5 both read rightly.

They start from the originals, since version 4 misreads or refuses some of what version 5 saves.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from common.source import TOKENIZER_FILES, Source
from common.sources import PlannedAdapter
from common.stack import Stack

FROM_BASE = (
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)
FROM_TOKENIZER = (*TOKENIZER_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*")


def write_config(stack: Stack, out: Path) -> None:
    base, loaded = stack.plan.base, stack.model.config
    (out / "generation_config.json").unlink(missing_ok=True)
    _copy(base, base.matching(*FROM_BASE), out)
    config = base.read_json("config.json")
    before = type(loaded).from_dict(base.read_json("config.json")).get_text_config()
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
    config = {}
    if "tokenizer_config.json" in source.files:
        config = source.read_json("tokenizer_config.json")
    config.pop("auto_map", None)
    if type(tokenizer) is transformers.TokenizersBackend:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # Its name in version 4, which version 5 still knows.
        config |= tokenizer.special_tokens_map | {"model_input_names": ["input_ids", "attention_mask"]}
    else:
        config["tokenizer_class"] = type(tokenizer).__name__
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 takes that key for a table.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    _write(out / "tokenizer_config.json", config)


def copy_adapter(adapter: PlannedAdapter, out: Path) -> None:
    _copy(adapter.source, adapter.files, out / adapter.source.subfolder)


def _for_both_versions(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = dict(config)
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            config[key] = _for_both_versions(part, dtype)
    if "dtype" in config or "torch_dtype" in config:
        config |= {"dtype": dtype, "torch_dtype": dtype}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:  # Version 4 would use its default, unseen.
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
