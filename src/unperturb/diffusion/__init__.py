"""Denoisers, noise levels and solvers, all in sigma coordinates."""
