"""From a spec to a model. Nothing here runs code from a model file."""
