"""What `python server.py` does before the server's packages exist, on the standard library alone. All of it is private.

`launcher.py` is the bundle's `server.py`. It calls `start`, which opens the port, answers 503 on it
while server.lock is installed, and then becomes the server. `packages.txt` lists what the server itself imports.
"""
