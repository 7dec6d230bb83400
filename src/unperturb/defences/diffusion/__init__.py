"""The purification loop and the parts that make each method."""
