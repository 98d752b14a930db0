"""What `image` and `audio` must know of file formats, beyond what Pillow and PyAV do. All of it is private."""
