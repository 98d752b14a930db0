"""sinllama_mcq's helpers: the prompt, a question's text and grammar, and faster decoding.

- On a CPU, a merged float32 Llama has its linear weights laid out once for oneDNN, and layers that read the same input
  run as one product (`packed_linear`).
- On a GPU, `CUDA_GRAPHS=true` decodes on a static cache and replays each step as a CUDA graph (`cuda_graphs`). Batch
  sizes and lengths are rounded up to a few buckets, all captured at start-up, so no request compiles anything.
"""
