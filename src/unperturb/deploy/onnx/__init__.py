"""A purifier, or a defended model, as one ONNX file."""
