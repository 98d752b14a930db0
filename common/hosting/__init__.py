"""The steps behind `endpoint` and `runtime`: where a handler lives, and in which process. All of it is private."""
