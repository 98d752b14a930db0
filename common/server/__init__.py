"""The bundle's own server. `boot` imports this file before any package is installed, so it imports nothing."""
