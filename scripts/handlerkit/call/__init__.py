"""Sending requests to an endpoint, and keeping the replies."""
