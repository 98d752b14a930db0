"""Continuous batching: one scheduler, and the engines that run a model for it.

    Job -> Sequence -> Scheduler -> Engine.append / step / release -> scores
    Completion <- Sequence, which samples and detokenizes <--------------'

`eager/` runs on torch, and `ort/` on ONNX Runtime. The platform's download would skip a folder with that full name.
"""
