"""From the model's scores to one token: the same arithmetic on every engine."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..errors import Fault
from ..request import GenerationRequest

__all__ = ["penalize", "pick"]

GREEDY_BELOW = 1e-5


@dataclass
class Choice:
    """A chosen token, with the model's raw log-probabilities: before any penalty, mask or temperature."""

    token: int
    logprob: float
    likeliest: dict[int, float]  # The best tokens at that step, best first.

    @classmethod
    def of(cls, token: int, logprobs: torch.Tensor, count: int) -> "Choice":
        possible = int(logprobs.isfinite().sum())  # JSON has no infinity.
        best = logprobs.topk(min(count, possible))
        return cls(token, float(logprobs[token]), dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)))


def penalize(scores: torch.Tensor, tokens: Iterable[int], penalty: float) -> None:
    """Apply the repetition penalty to these tokens, in place."""
    if penalty == 1:
        return
    seen = _indices(scores, set(tokens))
    old = scores[seen]
    scores[seen] = torch.where(old < 0, old * penalty, old / penalty)


def shift(scores: torch.Tensor, amounts: Mapping[int, float]) -> None:
    """Add each token's amount to its score, in place."""
    if amounts:
        scores[list(amounts)] += scores.new_tensor(list(amounts.values()))


def ban(scores: torch.Tensor, tokens: Sequence[int]) -> None:
    if tokens:
        scores[_indices(scores, tokens)] = -torch.inf


def repeating_tokens(history: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` tokens for the second time."""
    starts = range(len(history) - size + 1)
    tail = history[starts.stop :]
    return [history[start + size - 1] for start in starts if history[start : start + size - 1] == tail]


def pick(
    scores: torch.Tensor, request: GenerationRequest, generator: torch.Generator, min_p: float = 0.0, top_k: int = 0
) -> int | None:
    """The next token, or None when every one is masked."""
    likeliest = _likeliest(scores)
    highest = float(scores[likeliest])
    if math.isnan(highest):
        raise Fault(
            "The model's scores are NaN, so its weights are damaged or its dtype overflows.",
            "Check the weights, or set model.dtype in endpoint.toml to bfloat16 or float32.",
            kind="nan-scores",
        )
    if highest == -math.inf:
        return None
    if request.temperature < GREEDY_BELOW or highest == math.inf:
        return likeliest

    if 0 < top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    # With the highest score at zero, no temperature can make it overflow.
    chances = torch.softmax((scores - highest) / request.temperature, dim=-1)
    if request.top_p < 1:
        chances = _nucleus(chances, request.top_p)
    if min_p:
        chances[chances < min_p * chances.max()] = 0
    return int(torch.multinomial(chances, 1, generator=generator))


def _likeliest(scores: torch.Tensor) -> int:
    """A NaN counts as the highest."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return int(scores.detach().numpy().argmax())  # torch's is not vectorised, and takes ten times as long.
    return int(scores.argmax())


def _nucleus(chances: torch.Tensor, top_p: float) -> torch.Tensor:
    """Zero all but the likeliest chances that add up to `top_p`."""
    # Those under this floor sum to less than 1 - top_p. Sorting them too would cost a small model half its speed.
    floor = (1 - top_p) / (2 * len(chances))
    (candidates,) = torch.where(chances >= floor)
    ranked, order = chances[candidates].sort(descending=True)
    surplus = ranked.cumsum(0) - ranked >= top_p
    surplus[0] = False  # A tiny top_p is zero in float32, and would drop the likeliest token too.
    return torch.zeros_like(chances).scatter(0, candidates[order], ranked.masked_fill(surplus, 0))


def _indices(scores: torch.Tensor, tokens: Iterable[int]) -> torch.Tensor:
    """A token that the model only reads, such as an image's, may have no score."""
    count = len(scores)
    scored = [token for token in tokens if 0 <= token < count]
    return torch.tensor(scored, dtype=torch.long, device=scores.device)


def generator(device: torch.device, seed: int | None) -> torch.Generator:
    source = torch.Generator(device)
    if seed is None:
        source.seed()
    else:
        source.manual_seed(seed)
    return source
