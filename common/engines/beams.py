"""An encoder-decoder's beam search, which is transformers' own."""

import copy
import time
from typing import Any

import torch
from transformers import StoppingCriteriaList

from .. import machine
from ..allowance import Allowance
from ..vocab import id_list
from .job import Completion, FinishReason, Job


class BeamSearch:
    """One search runs at a time, on its caller's thread. So no text is padded, and callers take turns job by job."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = copy.deepcopy(model.generation_config)  # A scheduler on torch hides the model's own at times.
        self._config.update(do_sample=False, num_return_sequences=1, return_dict_in_generate=False)
        self._turns = Allowance(1)

    def run(self, job: Job, **options: Any) -> Completion:
        """`options` are those of a `GenerationConfig`, beside what the job holds."""
        request, config = job.request, copy.deepcopy(self._config)
        config.update(
            max_new_tokens=request.max_new_tokens,
            min_new_tokens=min(job.min_tokens, request.max_new_tokens),
            repetition_penalty=request.repetition_penalty,
            no_repeat_ngram_size=job.no_repeat_ngram_size,
            **options,
        )
        if job.forced_first is not None:
            config.forced_bos_token_id = job.forced_first

        def require_time() -> None:
            request.require_time("Searching the batch", "Send fewer texts, or ask for fewer beams.")

        with self._turns.take(1, require_time):
            require_time()
            written, is_late = self._search(job, config)
        request.progress.has_begun = True

        has_ended = written[-1] in id_list(config.eos_token_id)
        end_was_forced = config.forced_eos_token_id is not None and len(written) == request.max_new_tokens
        reason: FinishReason = "stop" if has_ended and not end_was_forced else "length"
        if is_late:
            reason = "time_limit"
            job.note_time_limit()
        return Completion(written[:-1] if has_ended else written, reason, len(job.prompt_ids))

    def _search(self, job: Job, config: Any) -> tuple[list[int], bool]:
        """The best beam's tokens, and whether the deadline ended the search."""
        is_late = False

        def past_deadline(beams: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            nonlocal is_late
            is_late = time.monotonic() > job.request.deadline
            return torch.full((len(beams),), is_late, device=beams.device)

        ids = torch.tensor([job.prompt_ids], device=self._model.device)
        stops = StoppingCriteriaList([past_deadline])
        try:
            [best] = self._model.generate(ids, config, attention_mask=torch.ones_like(ids), stopping_criteria=stops)
        finally:
            machine.dismiss_torch_threads()  # The next search is on another thread.
        return best[1:].tolist(), is_late
