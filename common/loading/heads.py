"""A model's heads: the tensors that may go unused, and those that an adapter may bring. Shared with `check`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

POOLER = re.compile(r"(\w+\.)?pooler\.(dense\.)?(weight|bias)")
# Only training reads these: the heads of pre-training, batch norm's counter, and the mask of SpecAugment.
TRAINING_ONLY = re.compile(
    r"(cls|vocab_transform|vocab_layer_norm|vocab_projector|sop_classifier|(\w+_)?predictions|quantizer|project_hid"
    r"|project_q)\..+|(.+\.)?(num_batches_tracked|masked_spec_embed)"
)
TASK_HEAD = re.compile(
    r"(lm_head|proj_out|embed_out|(pre_|class_labels_)?classifier|classification_head|score|qa_outputs|projector"
    r"|bbox_predictor)\..+|final_logits_bias"
)
# The layer with a row for each label.
LABEL_LAYER = re.compile(r"((class_labels_)?classifier|classification_head|score)(\.out_proj|\.\d+)?\.weight")


def spare_keys(unused: Iterable[str], ignored: Collection[str], *, other_head: bool) -> set[str]:
    """The unused tensors that are no sign of wrong weights. `ignored` is `model.ignore_keys`.

    A task's head is spare only if the model is meant to run with `other_head`: none, or an adapter's.
    """
    kinds = [POOLER, TRAINING_ONLY]
    if other_head:
        kinds.append(TASK_HEAD)
    spare = set()
    for key in unused:
        if any(kind.fullmatch(key) for kind in kinds) or any(re.search(pattern, key) for pattern in ignored):
            spare.add(key)
    return spare


def is_head(key: str) -> bool:
    """Whether an adapter may bring this tensor to a base that lacks it, or has it for other labels."""
    return bool(TASK_HEAD.fullmatch(key) or POOLER.fullmatch(key))


def label_count(shapes: Mapping[str, Sequence[int]]) -> int | None:
    """How many labels the head among these tensors has, if there is one."""
    layers = [key for key in shapes if LABEL_LAYER.fullmatch(key)]
    if not layers:
        return None
    last = max(layers)
    if last.startswith("class_labels_"):
        return shapes[last][0] - 1  # A detector has one more row, for "no object".
    return shapes[last][0]
