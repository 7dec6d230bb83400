"""The one runner: models and a sample, cut into units of work that a folder keeps."""
