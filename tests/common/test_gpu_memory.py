"""Running out of GPU memory is no bug of the handler's."""

import weakref

import pytest
import torch

from common.errors import Busy
from common.hosting.logs import log_failure
from common.server.replies import http_error

SHORTAGES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


@pytest.mark.parametrize("error", SHORTAGES)
def test_an_endpoint_is_busy_and_lets_go_of_the_tensors(error):
    held = []

    def predict():
        activations = torch.zeros(1)
        held.append(weakref.ref(activations))
        raise error

    with pytest.raises(Busy, match="out of memory"), log_failure():
        predict()
    assert held[0]() is None


def test_a_hand_written_handler_answers_503_and_only_for_that():
    errors = [*SHORTAGES, RuntimeError("CUDA error: an illegal memory access was encountered")]
    assert [http_error(error).status for error in errors] == [503, 503, 503, 500]
