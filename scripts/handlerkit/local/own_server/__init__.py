"""`serve` under the bundle's own server, which takes over the socket: no proxy stands in a token's way."""
