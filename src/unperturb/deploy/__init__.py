"""A defence at work: on files, as a screen, behind a server, as an ONNX file, and inside other libraries."""
