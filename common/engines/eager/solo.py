"""One sequence, run as `model.generate` would run it, but a step at a time."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from ..engine import Prompt
from ..token_rules import tokens_only


class _SetUp(Exception):
    """Leaves `generate` at the start of its own loop, with all that it has prepared."""

    def __init__(self, model: Any, ids: torch.Tensor, processors: Any, state: dict[str, Any]) -> None:
        self.model, self.ids, self.processors, self.state = model, ids, processors, state


class Solo:
    """`generate` does the setting up, since it knows each model's needs: encoders, positions, Whisper's prompt."""

    def __init__(self, model: Any, prompt: Prompt, inputs: Mapping[str, Any]) -> None:
        self.has_media = prompt.media is not None
        options: dict[str, Any] = {"max_new_tokens": max(prompt.most_tokens - len(prompt.ids), 1), "pad_token_id": 0}
        if prompt.ids:
            options["input_ids"] = torch.tensor([prompt.ids], device=model.device)
            options["attention_mask"] = torch.ones_like(options["input_ids"])
        try:
            with tokens_only(model):
                model.generate(custom_generate=_leave, **options | dict(inputs))
        except _SetUp as set_up:
            self.model = set_up.model  # A wrapper may have handed the call to a model inside it.
            self.ids, self.processors, self.state = set_up.ids, set_up.processors, set_up.state
        else:
            raise NotImplementedError(f"{type(model).__name__} decodes in a way of its own, which cannot be stepped.")

    def prefill(self) -> torch.Tensor:
        return self._run(self._inputs(self.ids, None, is_first_iteration=True))

    def decode(self, token: int) -> torch.Tensor:
        inputs = self.step_inputs(token)
        self.ids = self._followed_by(token)
        return self._run(inputs)

    def step_inputs(self, token: int) -> dict[str, Any]:
        """What the model would be given for this next token."""
        unread = 1 if self.state["use_cache"] else None
        return self._inputs(self._followed_by(token), unread)

    def _followed_by(self, token: int) -> torch.Tensor:
        return torch.cat([self.ids, self.ids.new_tensor([[token]])], dim=1)

    def _inputs(self, ids: torch.Tensor, unread: int | None, **options: Any) -> dict[str, Any]:
        return self.model.prepare_inputs_for_generation(ids, next_sequence_length=unread, **options, **self.state)

    def _run(self, inputs: dict[str, Any]) -> torch.Tensor:
        output = self.model(**inputs, return_dict=True)
        is_encoder_decoder = self.model.config.is_encoder_decoder
        self.state = self.model._update_model_kwargs_for_generation(output, self.state, is_encoder_decoder)
        scores = output.logits[:, -1].to(self.ids.device, torch.float32, copy=True)
        return self.processors(self.ids, scores)[0]


def _leave(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> NoReturn:
    raise _SetUp(model, input_ids, logits_processor, model_kwargs)
