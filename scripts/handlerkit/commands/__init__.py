"""One module a command, each with `configure(parser)` and `run(args)`, which returns the exit code."""
