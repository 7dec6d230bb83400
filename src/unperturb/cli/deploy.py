"""The commands `demo`, `purify`, `screen`, `serve` and `export`. Each imports torch only after its checks."""

import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unperturb._util.progress import progress_bar
from unperturb._util.words import plural
from unperturb.cli.startup import importing_torch, keep_freed_memory
from unperturb.cli.terminal import note, note_hardware, result
from unperturb.data.specs import examples
from unperturb.deploy.options import (
    SCREEN_OUTPUTS,
    DemoConfig,
    ExportConfig,
    PurifyConfig,
    ScreenConfig,
    ServeConfig,
    read_api_key,
)

if TYPE_CHECKING:
    from unperturb.data.folders import PlannedPicture

_PATHS = Parameter(name="PATH", negative=())
_LARGE_SIDE = 1000
_MANY_CALLS = 50


def demo(*, config: DemoConfig | None = None) -> None:
    """Attack some sample photos, purify them, and draw the result.

    It compares purify++, mani-pure and auto, unless you give a method or a setting. Without --offline, the first
    run downloads the classifier, which takes about 100 MB.
    """
    config = config or DemoConfig()
    config.check()
    with importing_torch():
        from unperturb.deploy.demo import CAVEAT, PERTURBATION, Demo, draw

    job, rows = Demo(config), []
    note_hardware({**job.methods, "the model": job.classifier})
    note(job.title)
    with progress_bar() as progress:
        for photo in progress.track(job.photos, description="Attacking and purifying"):
            rows.append(row := job.attack_and_purify(photo))
            result(photo, *(f"{name}: {panel.prediction}" for name, panel in row.items() if name != PERTURBATION))
    draw(rows, job.title, config.file)
    for line in (*CAVEAT.splitlines(), f"Wrote {config.file}"):
        result(line)


def purify(paths: Annotated[list[Path], _PATHS], /, *, config: PurifyConfig) -> int:
    """Purify pictures, and by default write each as a PNG of the same size.

    A picture may have up to 200 megapixels. The exit status is 0 when every picture was purified, 1 when
    some could not be purified or labelled, and 2 when the command could not start.

    Args:
        paths: Pictures, and folders to search for them.
    """
    config.check()
    plan = config.plan(paths)
    if plan.strays:
        note(
            f"Passing over {plural(len(plan.strays), 'file')} of other kinds: {examples(map(str, plan.strays), 20)}"
        )
    for failure in plan.failures:
        note(f"Failed: {failure.source}: {failure.reason}")
    if plan.replaced:
        note(f"Replacing {plural(plan.replaced, 'file')} in {config.folder}")
    if any(min(picture.shape[1:]) > _LARGE_SIDE for picture in plan.pictures):
        note(
            "Hint: large photos purify faster, and are better defended, if --size shrinks them to the model's size."
        )

    started = time.monotonic()
    done, unlabelled = _purify(config, plan.pictures) if plan.pictures else (0, 0)
    failed = len(plan.failures) + len(plan.pictures) - done
    ending = f"; {failed:,} failed." if failed else "."
    note(f"Purified {plural(done, 'picture')} in {time.monotonic() - started:.0f} s{ending}")
    return 1 if failed or unlabelled else 0


def _purify(config: PurifyConfig, pictures: "list[PlannedPicture]") -> tuple[int, int]:
    """Prints each outcome. Returns how many pictures were written, and how many of those got no label."""
    with importing_torch():
        from unperturb.data.folders import Failure
        from unperturb.deploy.folder import FolderJob
        from unperturb.deploy.models import caption

    job = FolderJob.load(config, pictures)
    note_hardware({"the method": job.preprocessor, "the model": job.classifier})
    calls, done, unlabelled = sum(map(job.cost, pictures)), 0, 0
    note(
        f"Purifying {plural(len(pictures), 'picture')} with {caption(config.method_name, job.preprocessor, calls)}."
    )
    header = ["input", "output", *([] if job.classifier is None else ["label before -> after"])]
    if sys.stdout.isatty():
        result(*header)
    else:  # programs read standard output as one picture a line
        note("  ".join(header))
    with progress_bar() as progress:
        bar = progress.add_task(f"0/{len(pictures)}", total=calls)
        with job.counting_calls(lambda count: progress.advance(bar, count)):
            for number, outcome in enumerate(job.run(pictures), start=1):
                progress.update(bar, description=f"{number}/{len(pictures)}")
                if isinstance(outcome, Failure):
                    note(f"Failed: {outcome.source}: {outcome.reason}")
                    continue
                if outcome.label_error:
                    note(f"No label for {outcome.source}: {outcome.label_error}")
                    unlabelled += 1
                labels = ["{} -> {}".format(*outcome.labels)] if outcome.labels else []
                result(outcome.source, outcome.target, *labels)
                done += 1
    return done, unlabelled


def screen(paths: Annotated[list[str], _PATHS], /, *, config: ScreenConfig) -> int:
    """Flag the images that look attacked, and write a defence that purifies only those.

    No labels are needed. The exit status is 0 when every image was screened, whether or not any was flagged, 1 when
    some could not be, and 2 when the command could not start.

    Args:
        paths: Pictures, folders to search for them, and data sets.
    """
    config.check()
    config.check_paths(paths)
    with importing_torch():
        from unperturb.deploy.screen import ScreenJob

    failures = []

    def failed(reason: str) -> None:
        failures.append(reason)
        note(f"Failed: {reason}")

    keep_freed_memory()
    job = ScreenJob(config, paths, failed)
    note_hardware({"the purifier": job.purifier, "the model": job.model})
    with progress_bar() as progress:
        bar = progress.add_task("Screening", total=job.count)
        found = job.run(lambda count: progress.advance(bar, count))
    result(found.summary)
    if failures:
        result(f"{plural(len(failures), 'input')} could not be screened, and the table leaves such inputs out.")
    result(f"Wrote {', '.join(SCREEN_OUTPUTS)} in {config.out}")
    return 1 if failures else 0


def serve(*, config: ServeConfig | None = None) -> int:
    """Purify and classify uploaded pictures over HTTP.

    POST a picture as the form file `image` to /purify or /classify; /docs describes both, and /metrics is for
    Prometheus. If UNPERTURB_API_KEY is set, /purify, /classify and /metrics need it in the header X-API-Key.
    Ctrl-C or SIGTERM gives the requests under way 25 seconds to finish.
    """
    config = config or ServeConfig()
    config.check()
    api_key = read_api_key()
    with ExitStack() as stack:
        try:
            with importing_torch():
                from unperturb.deploy.models import caption
                from unperturb.deploy.pipeline import Pipeline
                from unperturb.deploy.server import Server, listen, reserved
                from unperturb.models.classifier import class_names

            needs_key = api_key is None and not config.no_api_key
            listener = stack.enter_context(reserved(config.host, config.port, loopback_only=needs_key))
            pipeline = Pipeline.load(config, note)
        except KeyboardInterrupt:  # the usual message is about files
            return 130
        note_hardware({"the method": pipeline.preprocessor, "the model": pipeline.classifier})
        if pipeline.classifier is not None and not (pipeline.resizes or pipeline.screened):
            note("Hint: /classify purifies pictures at their own size, unless you add ,size=N to --classifier.")
        if pipeline.classifier is not None and not class_names(pipeline.classifier):
            note("Hint: the model names no classes, so /classify answers with numbers. --classes FILE gives names.")
        if config.observe:
            note("Observing: /classify answers as the bare model does, so nothing is defended.")
        keep_freed_memory()
        server = Server(pipeline, config, api_key)
        with server.stopping_on_signals():
            url, method = listen(listener), caption(config.method_name, pipeline.preprocessor)
            note(f"Serving {method}, with {'an' if api_key else 'no'} API key. See {url}/docs")
            result(url)
            server.serve(listener)
    return 0


def export(*, config: ExportConfig) -> None:
    """Write the purifier, or the whole defended model, as one ONNX file.

    Its input is "images", float32 NCHW in [0, 1], and its output is "purified". With a classifier, it first resizes
    the images to that one's size, and its output is "logits". A gated model also gives "score" and "flagged". An
    ONNX classifier's own graph is kept inside it.

    The file is float32 unless the precision is int8, and is checked against torch under ONNX Runtime. The methods
    cgdm, jpeg and clipure cannot be exported.
    """
    config.check()
    with importing_torch():
        from unperturb.deploy.models import caption
        from unperturb.deploy.onnx.export import OnnxExport, signature

    job = OnnxExport(config)
    preprocessor, denoiser = job.preprocessor, getattr(job.preprocessor, "denoiser", None)
    note_hardware({"the method": preprocessor, "the model": job.classifier})
    note(f"Exporting {caption(config.method_name, preprocessor, preprocessor.calls)}.")
    if preprocessor.calls > _MANY_CALLS:
        note("Hint: the graph holds every step, so it will be slow to make and to open. Fewer --steps are faster.")
    with progress_bar(time_left=False) as progress:
        stage = progress.add_task("Tracing", total=None)
        graph = job.trace()
        progress.update(stage, description="Checking")
        difference = job.write(graph)
    note(signature(graph.model))
    if config.size is None and not isinstance(graph.shape[2], str):
        note("This denoiser or method needs a fixed size: --size chooses another.")
    if graph.shape != graph.purified_shape:
        note("It first resizes the images to {} × {} pixels.".format(*graph.purified_shape[2:]))
    elif isinstance(graph.shape[2], str) and (largest := getattr(denoiser, "largest_small", None)):
        note(f"It holds the denoiser for photos. For images of up to {largest} pixels, give their --size.")
    if graph.draws and not config.noise_input:
        note(
            "Warning: workers that fork after the file was opened all draw the same noise. Have each call "
            "onnxruntime.set_seed(secrets.randbits(31)) and then open it, or export with --noise-input."
        )
    note(f"Under ONNX Runtime it is within {difference:.1e} of torch.")
    result(config.file)
