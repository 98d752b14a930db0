"""Deploying and rolling back: settings -> plan -> consent -> update -> wait -> read back -> an example."""
