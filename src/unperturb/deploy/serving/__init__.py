"""Purification and classification over HTTP."""
