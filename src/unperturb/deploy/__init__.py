"""A defence at work: on a folder, behind a server, or as an ONNX file."""
