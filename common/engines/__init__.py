"""Continuous batching: one scheduler, and the engines that run a model for it.

    Job -> Sequence -> Scheduler -> Engine.admit / step / release -> scores
    Completion <- Sequence, which samples and detokenizes <-------------'

`eager/` is the engine on torch, and `ort/` those on ONNX Runtime, a name that the platform's download would skip.
"""
