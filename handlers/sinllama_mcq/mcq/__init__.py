"""sinllama_mcq's helpers: the prompt, a question's text and grammar, and faster decoding."""
