"""teapot's helpers: prompts, answers, and T5 on ONNX Runtime."""
