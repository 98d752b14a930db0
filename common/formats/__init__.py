"""File formats: the record of a bake, and what Pillow and PyAV leave to us. All of it is private."""
