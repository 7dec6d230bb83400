"""`unperturb export`."""

from unperturb._util.words import plural
from unperturb.cli.terminal import note, note_hardware, progress_bar, result
from unperturb.deploy.options import ExportConfig

_MANY_CALLS = 50


def export(*, config: ExportConfig) -> None:
    """Write the purifier, or the whole defended model, as one ONNX file.

    Its input is "images", float32 NCHW in [0, 1], and its output is "purified". With a classifier, it first resizes
    the images to that one's size, and its output is "logits". A gated model also gives "score" and "flagged".

    The file is float32 unless the precision is int8, and is checked against torch under ONNX Runtime. The methods
    cgdm, jpeg and clipure cannot be exported.
    """
    config.check()
    from unperturb.deploy.onnx.export import OnnxExport
    from unperturb.deploy.onnx.graph import signature

    job = OnnxExport(config)
    preprocessor, denoiser = job.preprocessor, getattr(job.preprocessor, "denoiser", None)
    note_hardware({"the method": preprocessor, "the model": job.classifier})
    cost = f": {plural(preprocessor.calls, 'network call')}" if preprocessor.rounds else ""
    note(f"Exporting {preprocessor.caption(config.method_name)}{cost}.")
    if preprocessor.calls > _MANY_CALLS:
        note("Hint: the graph holds every step, so it will be slow to make and to open. Fewer --steps are faster.")
    with progress_bar(time_left=False) as progress:
        stage = progress.add_task("Tracing", total=None)
        graph = job.trace()
        progress.update(stage, description="Checking")
        difference = job.write(graph)
    note(signature(graph))
    if config.size is None and not isinstance(graph.shape[2], str):
        note("This denoiser or method needs a fixed size: --size chooses another.")
    if graph.shape != graph.purified_shape:
        note("It first resizes the images to {} × {} pixels.".format(*graph.purified_shape[2:]))
    elif isinstance(graph.shape[2], str) and (largest := getattr(denoiser, "largest_small", None)):
        note(f"It holds the denoiser for photos. For images of up to {largest} pixels, give their --size.")
    note(f"Under ONNX Runtime it is within {difference:.1e} of torch.")
    result(config.file)
