"""teapot's helpers: its prompts, the passages that they keep, and what is read from its answers."""
