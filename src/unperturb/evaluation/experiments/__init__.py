"""The papers' experiments: declared in files, and measured as `evaluate` measures."""
