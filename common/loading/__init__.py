"""The steps behind `sources`, `stack` and `adapter`. All of it is private."""
