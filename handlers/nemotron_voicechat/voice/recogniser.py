"""The caller's words, by greedy RNN-T decoding of the encoder's frames. The LLM never sees them."""

from typing import Any

import torch

MOST_PIECES_A_FRAME = 10  # As in NeMo's greedy decoding.
UNKNOWN = "<unk>"
WORD_START = "\u2581"


class Dictation:
    """One exchange's state in the recogniser: that of its predictor, after the last piece of a word."""

    def __init__(self, decoder: Any, joint: Any) -> None:
        self._decoder, self._joint = decoder, joint
        self._state = None
        self._predict(None)

    def write(self, encoded: torch.Tensor) -> str:
        """What this frame adds to the transcript. A space opens each word."""
        heard = self._joint.project_encoder(encoded[None, None])
        text = ""
        for _ in range(MOST_PIECES_A_FRAME):
            token = int(self._joint.joint_after_projection(heard, self._predicted).argmax())
            if token == self._decoder.blank_idx:
                break
            self._predict(torch.tensor([[token]], device=encoded.device))
            text += self._joint.vocabulary[token]
        return text.replace(UNKNOWN, "").replace(WORD_START, " ")

    def _predict(self, token: torch.Tensor | None) -> None:
        output, self._state = self._decoder.predict(token, self._state, add_sos=False)
        self._predicted = self._joint.project_prednet(output)
