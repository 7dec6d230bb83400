"""Attacks. They know nothing of diffusion."""
