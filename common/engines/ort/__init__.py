"""Models on a CPU through ONNX Runtime, as graphs that are written straight from a loaded model's weights.

That takes seconds and no tracing, so it does not depend on the host's torch.
"""
