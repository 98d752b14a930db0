"""The reader of pickled weights gives what torch gives, and calls nothing that a file names."""

import io
import pickle
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from common.loading import pickles
from common.loading.pickles import read_pickle

BOTH_FORMATS = pytest.mark.parametrize("as_zip", [True, False])


def saved(value, as_zip=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=as_zip)
    file.seek(0)
    return file


class Call:
    """Is pickled as a call of the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@BOTH_FORMATS
def test_tensors_come_back_as_they_were_saved(as_zip):
    grid = torch.arange(24.0).reshape(4, 6)
    noted, parameter = torch.ones(2), torch.nn.Parameter(torch.rand(3))
    noted.note = parameter.note = "an attribute"
    tensors = torch.nn.BatchNorm1d(2).state_dict()
    tensors |= {str(dtype): grid.to(dtype) for dtype in pickles.DTYPES if as_zip or dtype in pickles.STORAGES.values()}
    tensors |= {"whole": grid, "view": grid[1:, ::2].T, "empty": torch.zeros(0, 3), "noted": noted}
    tensors |= {"parameter": torch.nn.Parameter(grid), "noted parameter": parameter}

    found = read_pickle(saved({"step": 7, "nested": [(tensors, "සී")]}, as_zip))

    [(found_tensors, text)] = found["nested"]
    assert (found["step"], text, list(found_tensors)) == (7, "සී", list(tensors))
    for key, tensor in tensors.items():
        assert (found_tensors[key].dtype, found_tensors[key].shape) == (tensor.dtype, tensor.shape)
        assert found_tensors[key].tolist() == tensor.tolist()


@BOTH_FORMATS
def test_no_function_is_called(tmp_path, as_zip):
    marker = tmp_path / "marker"
    with pytest.raises(pickle.UnpicklingError, match="asks for"):
        read_pickle(saved({"weight": Call(Path.touch, marker)}, as_zip))
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize(
    ("offset", "shape", "strides"), [(0, (5,), (1,)), (4, (), ()), (-1, (1,), (1,)), (0, (5,), (2**62,))]
)
def test_a_tensor_stays_inside_its_data(offset, shape, strides):
    tensor = Call(torch._utils._rebuild_tensor_v2, torch.ones(4).storage(), offset, shape, strides, False, {})
    with pytest.raises(pickle.UnpicklingError, match="outside its data"):
        read_pickle(saved(tensor))


def test_data_shorter_than_its_record_is_refused():
    short = io.BytesIO()
    with zipfile.ZipFile(saved(torch.ones(4))) as whole, zipfile.ZipFile(short, "w") as archive:
        for name in whole.namelist():
            archive.writestr(name, b"1234" if name.endswith("/data/0") else whole.read(name))
    short.seek(0)
    with pytest.raises(pickle.UnpicklingError, match="cut short"):
        read_pickle(short)


@BOTH_FORMATS
def test_every_truncation_is_refused(as_zip):
    whole = saved({"weight": torch.ones(4)}, as_zip).getvalue()
    for length in range(len(whole)):
        with pytest.raises(pickle.UnpicklingError):
            read_pickle(io.BytesIO(whole[:length]))


def test_the_tar_format_is_refused(tmp_path):
    with tarfile.open(tmp_path / "old.bin", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(pickle.UnpicklingError):
        read_pickle(tmp_path / "old.bin")


def test_the_guard_keeps_torchs_options_and_leaves_other_calls_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", torch.load)  # To have it put back.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.bin")
    pickles.guard_torch_load()

    assert torch.load(tmp_path / "weights.bin", "meta", weights_only=True, mmap=True)["weight"].is_meta
    assert torch.load(saved(tmp_path), weights_only=False) == tmp_path
    with pytest.raises(pickle.UnpicklingError, match="asks for"):
        torch.load(saved(tmp_path), weights_only=True)
