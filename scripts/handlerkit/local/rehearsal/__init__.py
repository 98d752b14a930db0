"""A bundle, started as the platform starts it, on the container's replica."""
