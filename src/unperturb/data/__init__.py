"""Image data sets, read as streams, and the matching of their labels to a classifier's classes."""
