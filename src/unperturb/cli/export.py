"""`unperturb export`."""

import re
from dataclasses import replace
from pathlib import Path

from unperturb.cli.options import Flag, PurifierOptions
from unperturb.cli.terminal import note, plural, progress_bar, result
from unperturb.errors import UnperturbError
from unperturb.extras import require_extra
from unperturb.files import expand_home

_LONGEST_SIDE = 4096
_MANY_CALLS = 50


def export(
    *,
    out: Path,
    classifier: str | None = None,
    size: str | None = None,
    noise_input: Flag = False,
    overwrite: Flag = False,
    options: PurifierOptions | None = None,
) -> None:
    """Write the purifier, or the whole defended model, as one ONNX file.

    Its input is "images", float32 NCHW in [0, 1], and its output "purified", or "logits" with a classifier.
    It is first checked against torch under ONNX Runtime. Every method can be exported except cgdm.

    Args:
        out: The .onnx file to write.
        classifier: Put this classifier behind the purifier: the bundled cifar10-wrn, a hub id such as
            timm/resnet50.a1_in1k, a folder from train, or any other that `evaluate --help` lists.
        size: Fix the images' size, as 224 or HEIGHTxWIDTH. By default it is free where the denoiser and
            the method allow.
        noise_input: Take the noise as a second input, "noise", for checking. By default each call draws its own.
        overwrite: Replace a file that unperturb did not write. An input never is.
    """
    options, out = _in_float32(options or PurifierOptions()), expand_home(out)
    sides = None if size is None else _parse_size(size)
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript", feature="export")
    from unperturb.exporting.check import check
    from unperturb.exporting.description import describe
    from unperturb.exporting.destination import check_destination
    from unperturb.exporting.graph import build_graph, signature
    from unperturb.files import atomic_write
    from unperturb.loading.classifiers import load_classifier
    from unperturb.networks.classifier import class_names
    from unperturb.purification.defended import Defended

    specs = {"method": options.method or "auto", "denoiser": _denoiser(options), "classifier": classifier}
    check_destination(out, specs.values(), overwrite=overwrite)
    purifier = options.load()
    model = None if classifier is None else load_classifier(classifier, device=options.device)
    note(f"Exporting {options.describe(purifier)}: {plural(purifier.calls, 'network call')}.")
    if purifier.calls > _MANY_CALLS:
        note("Hint: the graph holds every step, so it will be slow to make and to open. Fewer --steps are faster.")
    with progress_bar(time_left=False) as progress:
        stage = progress.add_task("Tracing", total=None)
        graph = build_graph(purifier, model, size=sides, noise_input=noise_input)
        describe(graph.model, purifier, specs, None if model is None else class_names(model))
        progress.update(stage, description="Checking")
        difference = check(graph, purifier if model is None else Defended(purifier, model))
    with atomic_write(out) as file:
        file.write(graph.model.SerializeToString())
    note(signature(graph))
    if sides is None and not isinstance(graph.shape[2], str):
        note("This denoiser or method needs a fixed size: --size chooses another.")
    note(f"Under ONNX Runtime it is within {difference:.1e} of torch.")
    result(out)


def _in_float32(options: PurifierOptions) -> PurifierOptions:
    if options.precision not in ("auto", "float32"):
        raise UnperturbError(f"export writes float32, not {options.precision}: leave out --precision")
    if options.device not in ("auto", "cpu"):
        raise UnperturbError("export runs on the CPU, and its file names no device: leave out --device")
    return replace(options, precision="float32", device="cpu")


def _parse_size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?:[x×]([0-9]{1,9}))?", text.lower())
    height, width = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= min(height, width) <= max(height, width) <= _LONGEST_SIDE:
        raise UnperturbError(f"--size is a side or HEIGHTxWIDTH, each from 1 to {_LONGEST_SIDE}, not {text!r}")
    return height, width


def _denoiser(options: PurifierOptions) -> str:
    """The spec of the one that will be loaded, which a settings file may name."""
    from unperturb.choices import parse_choice
    from unperturb.loading.denoisers import DEFAULT_DENOISER
    from unperturb.loading.settings_files import is_settings_file, read_settings

    spec, method = options.denoiser, parse_choice(options.method or "")[0]
    if spec is None and is_settings_file(method):
        spec = read_settings(method, denoiser_given=False, trust_code=options.trust_code).denoiser
    return spec or DEFAULT_DENOISER
