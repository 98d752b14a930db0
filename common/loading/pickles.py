"""Reads what `torch.save` wrote, without letting the file run code.

`torch.load(weights_only=True)` is not enough. Before torch 2.6 it runs TorchScript archives and trusts the tar format
(CVE-2025-32434), and before 2.10 a pickle can write outside its tensors (CVE-2026-24747). So torch never parses the
file: the pickle yields plain records, and the tensors are made from those afterwards.
"""

import contextlib
import io
import os
import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any, NamedTuple

import torch
from torch import load as torch_load

FIRST_SAFE_TORCH = "2.10"
ZIP_SIGNATURE = b"PK\x03\x04"
# fmt: off
STORAGES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}
# fmt: on
DTYPES = (*STORAGES.values(), torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64)


class _Storage(NamedTuple):
    dtype: torch.dtype
    key: str
    length: int


class _Tensor(NamedTuple):
    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """A pickle can call only what `find_class` hands it. It can also set attributes, so each function is a new one."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {f"torch.{kind}Storage": dtype for kind, dtype in STORAGES.items()}
        known |= {str(dtype): dtype for dtype in DTYPES}
        known |= {
            "collections.OrderedDict": OrderedDict,
            "torch.storage.UntypedStorage": torch.uint8,
            "torch.Tensor": None,
            "torch.Size": lambda lengths: tuple(lengths),
            "torch._utils._rebuild_tensor_v2": lambda data, offset, shape, strides, _grad, _hooks: _Tensor(
                data, data.dtype, offset, shape, strides
            ),
            "torch._utils._rebuild_tensor_v3": lambda data, offset, shape, strides, _grad, _hooks, dtype: _Tensor(
                data, dtype, offset, shape, strides
            ),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
        }
        if f"{module}.{name}" not in known:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return known[f"{module}.{name}"]

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, _device, length, *view = reference
        if any(view):
            raise pickle.UnpicklingError("it was saved before torch 0.4")
        return self.storages.setdefault(key, _Storage(dtype, key, length))


def read_pickle(file: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Tensors, on the CPU, and plain values, in dicts, lists and tuples. Anything else raises `UnpicklingError`."""
    with contextlib.ExitStack() as closing:
        if isinstance(file, str | os.PathLike):
            file = closing.enter_context(open(file, "rb"))
        start = file.read(len(ZIP_SIGNATURE))
        file.seek(-len(start), os.SEEK_CUR)
        try:
            records, data = _read_zip(file) if start == ZIP_SIGNATURE else _read_stream(file)
            return _with_tensors(records, data)
        except Exception as error:  # A damaged pickle raises nearly any kind.
            raise pickle.UnpicklingError(f"The file is damaged, or holds more than tensors: {error}") from error


def guard_torch_load() -> None:
    """Make `weights_only=True` safe in this process, for the libraries that read a model's files themselves."""
    if torch.__version__ < FIRST_SAFE_TORCH:  # torch's version string compares as a version.
        torch.load = _guarded_load


def _guarded_load(f: Any, *arguments: Any, **options: Any) -> Any:
    if options.get("weights_only"):
        rewritten = io.BytesIO()  # torch reads only this, and still applies `map_location` in its own way.
        torch.save(read_pickle(f), rewritten)
        rewritten.seek(0)
        return torch_load(rewritten, *arguments, **options | {"mmap": False})
    return torch_load(f, *arguments, **options)


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, Any]]:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        top = names[0].partition("/")[0]
        if f"{top}/byteorder" in names and archive.read(f"{top}/byteorder") != b"little":
            raise ValueError("it was saved on a big-endian machine")
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{top}/data.pkl")))
        records = unpickler.load()
        data = {}
        for key, storage in unpickler.storages.items():
            with archive.open(f"{top}/data/{key}") as member:
                data[key] = _read_storage(member, storage)
    return records, data


def _read_stream(file: IO[bytes]) -> tuple[Any, dict[str, Any]]:
    """The format before torch 1.6: five pickles, and then each storage behind its length."""
    magic_number, _version, _machine = (_Unpickler(file).load() for _ in range(3))
    if magic_number != torch.serialization.MAGIC_NUMBER:
        raise ValueError("torch did not save it")
    unpickler = _Unpickler(file)
    records = unpickler.load()
    data = {}
    for key in _Unpickler(file).load():
        file.read(8)
        data[key] = _read_storage(file, unpickler.storages[key])
    return records, data


def _read_storage(file: IO[bytes], storage: _Storage) -> Any:
    size = storage.length * storage.dtype.itemsize
    content = bytearray(file.read(size))
    if len(content) != size:
        raise ValueError("it is cut short")
    if not content:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(content, dtype=torch.uint8)


def _with_tensors(value: Any, data: dict[str, Any]) -> Any:
    if isinstance(value, _Tensor):
        return _make_tensor(value, data[value.storage.key])
    if isinstance(value, dict):
        return {key: _with_tensors(item, data) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_with_tensors(item, data) for item in value)
    return value


def _make_tensor(record: _Tensor, content: Any) -> Any:
    if 0 in record.shape:
        return torch.empty(record.shape, dtype=record.dtype)
    numbers = content.view(record.dtype)
    # In Python's integers, which cannot overflow.
    last = record.offset + sum((size - 1) * step for size, step in zip(record.shape, record.strides, strict=True))
    if min(record.offset, *record.shape, *record.strides, 0) < 0 or last >= len(numbers):
        raise ValueError("a tensor reaches outside its data")
    return numbers.as_strided(record.shape, record.strides, record.offset)
