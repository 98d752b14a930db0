"""Puts a stack's model and tokenizer inside the sentence-transformers modules that were saved with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from sentence_transformers.util import import_from_string
from tokenizers import normalizers

from ..source import SMALL_FILES, Source
from ..sources import ADAPTER_CONFIG, Plan
from . import sentence_modules
from .sentence_modules import BAD_MODULES, MODEL_CONFIG, MODULES
from .view import view_of

SAVED_OPTIONS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")


class _Stack(Protocol):
    model: Any
    tokenizer: Any
    plan: Plan


def wrap_stack(stack: _Stack) -> Any:
    """A `SentenceTransformer`, with the modules of the last part of the stack that has any."""
    source = sentence_modules.last_with_modules(stack.plan.parts)
    if source is None:
        return _with_pooling(stack)
    sentence_modules.require_runnable(source, "feature-extraction")
    try:
        return _with_saved_modules(stack, source)
    except (ImportError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        problem = f"has sentence-transformers modules that do not load: {str(error)[:400]}"
        raise source.error(problem, f"See that every folder in its {MODULES} is whole.", kind=BAD_MODULES) from error


def _with_saved_modules(stack: _Stack, source: Source) -> Any:
    folder = source.fetch(sentence_modules.module_files(source))
    modules = [_transformer(stack, Transformer.load, _files(source, "sentence_*_config.json"))]
    for module in sentence_modules.read_modules(source)[1:]:
        if not module.in_router:
            module_class: Any = import_from_string(module.type)
            modules.append(module_class.load(str(folder / module.path), local_files_only=True))
    config = source.optional_json(MODEL_CONFIG)
    return _assemble(stack, modules, **{name: config.get(name) for name in SAVED_OPTIONS})


def _with_pooling(stack: _Stack) -> Any:
    """A plain model's token vectors are pooled as the library would pool them."""
    if stack.plan.baked:
        problem = f"was baked without a {MODULES}, so how it pools is unknown."
        fix = "Copy the original's sentence-transformers files and folders into it, or serve it unbaked."
        raise stack.plan.base.error(problem, fix, kind=BAD_MODULES)
    transformer = _transformer(stack, Transformer, [])  # Unlike `load`, that finds a chat template by itself.
    if transformer.module_output_name != "token_embeddings":  # As with CLIP, which pools by itself.
        return _assemble(stack, [transformer])
    config = stack.model.config
    is_causal = str((config.architectures or [""])[0]).endswith("ForCausalLM") and getattr(config, "is_causal", True)
    pooling = Pooling(transformer.get_embedding_dimension(), "lasttoken" if is_causal else "mean")
    return _assemble(stack, [transformer, pooling])


def _assemble(stack: _Stack, modules: list[Any], **options: Any) -> Any:
    return SentenceTransformer(modules=modules, device=str(stack.model.device), local_files_only=True, **options)


def _transformer(stack: _Stack, load: Callable[..., Any], saved_options: list[Path]) -> Any:
    """sentence-transformers takes no loaded model, so it loads one on the meta device and we swap in the stack's."""
    plan = stack.plan
    configs = [*_files(plan.base, *SMALL_FILES), *_files(plan.tokenizer, *SMALL_FILES), plan.base.file("config.json")]
    configs = [path for path in configs if not path.name.startswith((ADAPTER_CONFIG, "sentence_"))]
    weightless = {"model_kwargs": {"device_map": "meta"}, "config_kwargs": {"quantization_config": None}}
    with view_of([*configs, *saved_options]) as folder, _quiet():
        save_file({}, folder / "model.safetensors")
        transformer = load(str(folder), **weightless)
    _take_options(stack.tokenizer, transformer)
    transformer.model, transformer.processor = stack.model, stack.tokenizer
    stack.model.config.use_cache = False
    if any("hidden_states" in (each["method_output_name"] or ()) for each in transformer.modality_config.values()):
        stack.model.config.output_hidden_states = True  # It reads an inner layer, so it must stay on torch.
    # Or a model that also sees images would open a text that looks like a link or a path.
    textual = [modality for modality in transformer.modalities if modality in ("text", "message")]
    transformer.input_formatter.supported_modalities = textual
    return transformer


def _take_options(tokenizer: Any, transformer: Any) -> None:
    """The library has applied the saved options to its own copy of the tokenizer."""
    own = transformer.tokenizer
    tokenizer.model_max_length = own.model_max_length
    tokenizer.padding_side = own.padding_side
    tokenizer.chat_template = transformer.processor.chat_template or tokenizer.chat_template
    if not transformer.do_lower_case:
        return
    if tokenizer.is_fast:
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    else:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True


def _files(source: Source, *patterns: str) -> list[Path]:
    names = source.matching(*patterns)
    folder = source.fetch(names)
    return [folder / name for name in names]


@contextmanager
def _quiet() -> Iterator[None]:
    """Or transformers would report every weight as missing."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
