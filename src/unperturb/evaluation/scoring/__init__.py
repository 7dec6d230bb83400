"""Judging a defence: its views, its scores, their statistics, and the checks on them."""
