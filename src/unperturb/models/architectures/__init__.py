"""Architectures, and the wrappers that run them fast."""
