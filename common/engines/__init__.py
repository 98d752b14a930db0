"""Continuous batching: one scheduler, and the engines that run a model for it.

    handler -> Job -> Scheduler -> Engine.admit / step / release -> scores
                tokens <- Row (one sampler a job) <-'

`eager/` is the engine on torch, and `ort/` those on ONNX Runtime, a name that the platform's download would skip.
"""
