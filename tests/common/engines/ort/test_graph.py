import subprocess
import sys

import numpy as np
import pytest
import torch

from common.engines.ort.graph import GraphWriter, Session
from support import ROOT


def test_a_session_outlives_the_weights_that_it_was_given():
    add, weight = GraphWriter(), torch.ones(100, 100)
    session = Session(add.finish([add("Add", add.input(100, 100), weight)]))
    weight.zero_()
    assert session(np.ones((100, 100), np.float32))[0].min() == 2


@pytest.mark.slow
def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    environ = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    code = "from common.engines.ort.graph import *\n"
    code += "add = GraphWriter(); Session(add.finish([add('Abs', add.input(1))]))"
    subprocess.run([sys.executable, "-c", code], env=environ, check=True)
    assert not list(tmp_path.iterdir())  # With telemetry on, it stores a device id and its events here.


def test_a_session_outlives_the_matrices_that_it_repacked_without_a_copy():
    add, matrix, bias = GraphWriter(), torch.ones(100, 300), torch.ones(100, 100)
    product = add("FusedMatMul", add.input(100, 300), add.matrix(matrix), transB=1)
    session = Session(add.finish([add("Add", product, bias)]))
    matrix.zero_()
    bias.zero_()
    assert (session(np.ones((100, 300), np.float32))[0] == 301).all()
