"""`unperturb export`."""

from unperturb._util.words import plural
from unperturb.cli.terminal import note, progress_bar, result
from unperturb.config.deploy import ExportConfig

_MANY_CALLS = 50


def export(*, config: ExportConfig) -> None:
    """Write the purifier, or the whole defended model, as one ONNX file.

    Its input is "images", float32 NCHW in [0, 1], and its output is "purified", or "logits" with a classifier.
    It is first checked against torch under ONNX Runtime. The methods cgdm, jpeg and clipure cannot be exported.
    """
    config.check()
    from unperturb.deploy.onnx.export import OnnxExport
    from unperturb.deploy.onnx.graph import signature

    job = OnnxExport(config)
    preprocessor = job.preprocessor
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
    note(f"Under ONNX Runtime it is within {difference:.1e} of torch.")
    result(config.file)
