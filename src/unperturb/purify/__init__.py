"""Diffusion purification. The papers' methods are in recipes.py, and purifier.py is the one loop that runs them."""
