"""Puts the stack's model and tokenizer inside the sentence-transformers modules that were saved with it.

The library would load the weights itself, without the stack's adapters and checks. It has no public way to be handed
a model, so this overrides three of its private methods, and endpoint.toml pins its version.
"""

import json
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from common.files import read_text
from common.one_pass import fit_tokenizer
from common.source import Source
from common.stack import Stack

MODULES = "modules.json"
MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def wrap_stack(stack: Stack) -> Any:
    """With the modules of the last part of the stack that has any. A plain model's token vectors are pooled."""
    parts = [stack.plan.base, *(adapter.source for adapter in stack.plan.adapters)]
    with_modules = [part for part in parts if MODULES in part.files]
    if with_modules:
        model = _with_saved_modules(stack, with_modules[-1])
    elif stack.plan.baked:
        problem = f"was baked without a {MODULES}, so how it pools is unknown."
        fix = "Copy the original's sentence-transformers files and folders into it, or serve it unbaked."
        raise stack.plan.base.error(problem, fix, kind="bad-modules")
    else:
        model = _with_pooling(stack)
    # Or a model that also sees images would open a text that looks like a link or a path.
    model[0].input_formatter.supported_modalities = [each for each in model.modalities if each in ("text", "message")]
    fit_tokenizer(stack.tokenizer, stack.model)
    return model


def _with_saved_modules(stack: Stack, source: Source) -> Any:
    transformer = _transformer_class(stack)

    class Model(SentenceTransformer):
        def _load_module_class_from_ref(self, *arguments: Any, **options: Any) -> Any:
            found = super()._load_module_class_from_ref(*arguments, **options)
            return transformer if found is Transformer else found

    try:
        model = Model(str(_download(source)), device=str(stack.model.device), local_files_only=True)
    except (ImportError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        problem = f"has sentence-transformers modules that do not load: {str(error)[:400]}"
        raise source.error(problem, f"See that every folder in its {MODULES} is there.", kind="bad-modules") from error
    if not isinstance(model[0], transformer):
        problem = "was not saved as a SentenceTransformer that begins with a Transformer module."
        raise source.error(problem, f"Set {source.fix} to one that was.", kind="bad-modules")
    return model


def _with_pooling(stack: Stack) -> Any:
    transformer = _transformer_class(stack)()
    config = stack.model.config
    is_causal = str((config.architectures or [""])[0]).endswith("ForCausalLM") and getattr(config, "is_causal", True)
    pooling = Pooling(transformer.get_embedding_dimension(), "lasttoken" if is_causal else "mean")
    return SentenceTransformer(modules=[transformer, pooling], device=str(stack.model.device), local_files_only=True)


def _download(source: Source) -> Path:
    """Each later module has a folder of its own, for its config and any weights."""
    for module in json.loads(read_text(source.file(MODULES))):
        if module["path"]:
            source.fetch(f"{module['path']}/{name}" for name in MODULE_FILES)
    return source.folder()


def _transformer_class(stack: Stack) -> type:
    class StackTransformer(Transformer):
        def __init__(self, model_name_or_path: str = "", **options: Any) -> None:
            super().__init__(str(stack.plan.tokenizer.folder()), **options)

        def _load_config(self, *_: Any, **__: Any) -> tuple[Any, bool]:
            return stack.model.config, False

        def _load_model(self, *_: Any, **__: Any) -> Any:
            return stack.model

        @property
        def processor(self) -> Any:
            return stack.tokenizer

        @processor.setter
        def processor(self, loaded: Any) -> None:
            """The library's own copy has the options that were saved with the modules."""
            loaded = getattr(loaded, "tokenizer", loaded)
            stack.tokenizer.model_max_length = loaded.model_max_length
            stack.tokenizer.padding_side = loaded.padding_side

    return StackTransformer
