"""Benchmarks: each handler beside a plain transformers one, interleaved in one run."""
