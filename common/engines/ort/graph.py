"""Writing an ONNX graph node by node, and running it in ONNX Runtime."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from ... import machine
from ..engine import Unsupported

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at import, and reporting is on by default.

import onnxruntime

__all__ = ["Graph", "GraphWriter", "Session", "Value", "as_array", "require_plain"]

Value = str  # The name of a graph's input, or of a node's output.
Branch = Callable[[], list[Value]]

FUSED_DOMAIN = "com.microsoft"
FUSED_OPERATORS = {
    "DynamicQuantizeMatMul",
    "FastGelu",
    "FusedMatMul",
    "Gelu",
    "GroupQueryAttention",
    "MatMulIntegerToFloat",
    "MultiHeadAttention",
    "QuickGelu",
}
LARGEST_INLINE_CONSTANT = 4096  # In elements. The optimiser must be able to read shapes and axes.
PEAK_BYTES = 5  # What a conversion takes at its peak, on top of the loaded model, for each parameter.


@dataclass
class Graph:
    """The weights are kept apart from the nodes, since one ONNX message holds at most 2 GB."""

    nodes: bytes
    weights: dict[str, np.ndarray]
    matrices: frozenset[str] = frozenset()  # The weights that came from `GraphWriter.matrix`.


class GraphWriter:
    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.weights: dict[str, np.ndarray] = {}
        self._matrices: set[str] = set()
        self._numbers = itertools.count()

    def input(self, *shape: int | str, dtype: type = np.float32) -> Value:
        """A string in `shape` names a size that varies."""
        name = f"input{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> Value:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[Value]:
        """Add a node with `count` outputs. An operand is a value, a constant, or None for an optional one left out."""
        names = [self._name(operand) for operand in operands]
        outputs = [f"{operator}.{next(self._numbers)}" for _ in range(count)]
        domain = FUSED_DOMAIN if operator in FUSED_OPERATORS else ""
        self.nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def either(self, condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
        """Each branch adds its nodes, and returns its outputs. Only one of them runs."""
        outer, branches = self.nodes, {}
        for name, branch in (("then_branch", then), ("else_branch", otherwise)):
            self.nodes = []
            outputs = _floats(branch())
            branches[name] = helper.make_graph(self.nodes, name, [], outputs)
        self.nodes = outer
        return self.several(len(outputs), "If", condition, **branches)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        graph = helper.make_graph(self.nodes, "graph", self.inputs, _floats(outputs), self.constants)
        versions = [helper.make_opsetid("", 17), helper.make_opsetid(FUSED_DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=versions, ir_version=9)
        return Graph(model.SerializeToString(), self.weights, frozenset(self._matrices))

    def _name(self, operand: Any) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Value):
            return operand
        return self.constant(operand)

    def constant(self, value: Any) -> Value:
        """Operands become constants by themselves. Call this for one that several nodes share."""
        name = f"constant{len(self.constants)}"
        if isinstance(value, torch.Tensor):
            value = value.detach().contiguous().numpy()
        array = np.asarray(value)
        if array.size <= LARGEST_INLINE_CONSTANT:
            tensor = numpy_helper.from_array(array, name)
        else:
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor.external_data.add(key="location", value=name)
            self.weights[name] = array
        self.constants.append(tensor)
        return name

    def matrix(self, weight: torch.Tensor) -> Value:
        """Only for the 2-D right operand of one FusedMatMul, which a session repacks, and so need not copy first."""
        name = self.constant(weight)
        self._matrices.add(name)
        return name


def _floats(names: Sequence[Value]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]


class Session:
    """A graph that is ready to be called with its inputs in order. It keeps its own copy of the weights."""

    def __init__(self, graph: Graph, *, optimize: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads = machine.cpu_threads()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False  # It would keep a plan for every shape that it has seen.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The next graph needs the cores.
        options.add_session_config_entry("session.set_denormal_as_zero", "1")  # For its own threads.
        self._kept: dict[str, np.ndarray] = {}
        others = {name: each for name, each in graph.weights.items() if name not in graph.matrices}
        if _size(others) < _size(graph.weights) / 2:  # It then copies nothing, and reads on what it does not repack.
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
            self._kept = {name: each.copy() for name, each in others.items()}
        weights = graph.weights | self._kept
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in weights.values()]
        options.add_external_initializers(list(weights), values)
        try:
            with _without_denormals():  # It sets that for this thread too, and would leave it set.
                self.session = onnxruntime.InferenceSession(graph.nodes, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base class of their own.
            raise Unsupported(str(error)) from error
        self.session.disable_fallback()  # That would build the session again, from weights that are gone.
        self.names = [each.name for each in self.session.get_inputs()]
        self.output_names = [each.name for each in self.session.get_outputs()]
        self._binding = self.session.io_binding()
        self._bound: object = None

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with _without_denormals():
            return self.session.run(None, dict(zip(self.names, inputs, strict=True)))

    def run_each(self, runs: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """The first output for each set of inputs. Give the largest first.

        Each thread takes a run of its own, which is faster than sharing every operator of one. They are the session's
        threads, so one that has no run helps the others, and there are never more of them than cores.
        """
        waiting = iter(runs)
        while wave := list(itertools.islice(waiting, self._threads)):
            with ExitStack() as started:
                others = [started.enter_context(self._in_background(inputs)) for inputs in wave[1:]]
                first = self(*wave[0])
            for inputs, outputs in zip(wave, [first, *others], strict=True):
                yield (outputs or self(*inputs))[0]  # One that failed has no outputs, and raises its error here.

    @contextmanager
    def _in_background(self, inputs: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Leaving waits for the run, which reads `inputs` in place, and fills the list."""
        outputs: list[np.ndarray] = []
        done: SimpleQueue[list[np.ndarray]] = SimpleQueue()
        # A callback written in Python could lose the GIL to a thread that then ends the session, and so waits for it.
        self.session.run_async(None, dict(zip(self.names, inputs, strict=True)), done.put, None)
        try:
            yield outputs
        finally:
            outputs += done.get()

    def run_in_place(self, inputs: Sequence[np.ndarray], state: np.ndarray) -> np.ndarray:
        """The first output. Each array of `state` follows the inputs, and is also the next of the outputs."""
        binding = self._binding
        for name, array in zip(self.names, inputs, strict=False):
            binding.bind_cpu_input(name, array)
        binding.bind_output(self.output_names[0])
        place = (state.ctypes.data, state.shape, state.strides)
        if place != self._bound:  # It seldom moves between steps, and binding it costs as much as a layer.
            for name, output, array in zip(self.names[len(inputs) :], self.output_names[1:], state, strict=True):
                binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
                binding.bind_output(output, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            self._bound = place
        with _without_denormals():
            self.session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()


def _size(weights: dict[str, np.ndarray]) -> int:
    return sum(each.nbytes for each in weights.values())


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Softmax leaves numbers below 1e-38, and x86 is so slow with them that attention can take twice as long."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def require_plain(model: Any) -> None:
    """A graph is written from float weights that are whole and in memory."""
    require_on_cpu(model)
    if any("lora_" in name for name, _ in model.named_parameters()):
        raise Unsupported("it has an adapter that is not merged.")


def require_on_cpu(model: Any) -> None:
    devices = {str(tensor.device) for tensor in model.parameters()}
    if devices != {"cpu"}:
        raise Unsupported(f"it is on {', '.join(sorted(devices))}.")
    if getattr(model, "is_quantized", False):
        raise Unsupported("it is already quantised.")


def require_memory(parameters: int, other_bytes: int = 0) -> None:
    needed = parameters * PEAK_BYTES + other_bytes
    free = machine.free_memory()
    if needed > free:
        raise Unsupported(f"converting it takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free.")


def as_array(weight: torch.Tensor) -> np.ndarray:
    """A copy, since a view would keep the whole checkpoint mapped."""
    return weight.detach().float().numpy().copy()
