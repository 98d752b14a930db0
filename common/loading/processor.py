"""A stack's processor: what turns images or sound into the model's inputs."""

from pathlib import Path
from typing import Any

import transformers

from ..source import BAD_FILE, Source
from ..sources import PROCESSOR_FILES, Plan
from .decoding import processor_template, tokenizer_template
from .view import view_of


def load_processor(plan: Plan, tokenizer: Any) -> Any:
    """That of the last part of the stack that has one, with the stack's `tokenizer`.

    It is an image processor or a feature extractor alone where the model has nothing more, or `tokenizer` is None.
    """
    source = _processor_source(plan)
    try:
        with view_of(_files(plan, source)) as folder:
            processor = _load(folder, with_tokenizer=tokenizer is not None)
    except (ImportError, OSError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[:250]
        fix = "Save it again."
        if not transformers.utils.is_torchvision_available():
            fix = "Install torchvision, as the container has, or save the processor again."
        raise source.error(f"has a processor that does not load ({cause}).", fix, kind=BAD_FILE) from error
    if isinstance(processor, transformers.ProcessorMixin):
        processor.tokenizer = tokenizer
        processor.chat_template = processor_template(plan) or processor.chat_template or tokenizer_template(plan)
    return processor


def _processor_source(plan: Plan) -> Source:
    for part in reversed(plan.parts):
        if part.matching(*PROCESSOR_FILES):
            return part
    raise plan.base.error(
        "has no processor for images or sound.",
        f"Add its preprocessor_config.json, or set {plan.base.fix} to a model that has one.",
        kind="no-processor",
    )


def _files(plan: Plan, source: Source) -> list[Path]:
    """A trainer may save the processor without the tokenizer or the model's config, which loading it needs."""
    of_tokenizer = []
    if plan.tokenizer.has_tokenizer:
        of_processor = plan.tokenizer.matching("*processor_config.json", "chat_template.*")
        of_tokenizer = [path for path in plan.tokenizer.folder().iterdir() if path.name not in of_processor]
    own = [source.file(name) for name in source.matching("*processor_config.json")]
    return [*of_tokenizer, *own, plan.base.file("config.json")]


def _load(folder: Path, *, with_tokenizer: bool) -> Any:
    if with_tokenizer:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        if not isinstance(processor, transformers.PreTrainedTokenizerBase):  # Its last resort.
            return processor
    settings, _ = transformers.FeatureExtractionMixin.get_feature_extractor_dict(folder)
    if "sampling_rate" in settings:
        return transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    # The package's own name for this class is a stand-in where torchvision is missing, though Pillow would do.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
