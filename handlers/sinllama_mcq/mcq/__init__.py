"""sinllama_mcq's helpers: the prompt, and a question's text and grammar."""
