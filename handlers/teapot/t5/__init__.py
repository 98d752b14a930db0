"""teapot's helpers: prompts, answers, and T5 on ONNX Runtime.

On a CPU, `engine` runs two graphs that `conversion` builds straight from the loaded T5's weights: the encoder, and one
decoder step.

- By default, linear layers are int8, with a scale for each weight row and each token. The feed-forward output has a few
  huge channels, so it is first rotated in blocks of 16. Attention, norms and the residual stream stay in float32.
- Cross-attention applies its key and value weights to each step's one query, not to every token of the prompt.
- Another architecture, a GPU, a quantised checkpoint or an unmerged adapter falls back to torch, with a log line.
"""
