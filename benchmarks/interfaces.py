"""The finished features through Python, the command line, HTTP and ONNX, as ratios within one run. Linux only.

python benchmarks/interfaces.py [avx2 python onnx start large purify screen serve evaluate]

Each part runs in a process of its own and imports only what it needs, since a child's peak memory starts from its
parent's. The parts `large` and `evaluate` take an earlier release from the repository's history.
"""

import compileall
import http.client
import io
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import cyclopts
import numpy as np
import skimage.data
from PIL import Image

ROOT, EARLIER = Path(__file__).resolve().parents[1], "1025ef6"
RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
GATE = "gated,max_collapse=20"
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
CLIENTS, TURNS, MOST_BYTES = 32, 5, 1e9


class Input(NamedTuple):
    """Files of one `size`, the model that suits them, and how many make a usual folder."""

    name: str
    size: tuple[int, int]
    model: str
    count: int

    def files(self, count: int) -> list[bytes]:
        """JPEGs of different parts of the sample photos."""
        files, random = [], np.random.default_rng(0)
        for _, photo in zip(range(count), cycle(samples())):
            box = (*random.uniform(0, 60, 2), *(photo.size - random.uniform(0, 60, 2)))
            photo.resize(self.size, box=box).save(file := io.BytesIO(), "JPEG", quality=90)
            files.append(file.getvalue())
        return files

    def folder(self, count: int) -> str:
        (folder := Path(f"{self.name}-{count}")).mkdir()
        for number, file in enumerate(self.files(count)):
            (folder / f"{number}.jpg").write_bytes(file)
        return str(folder)

    def images(self, count: int) -> Any:
        import torch

        pixels = np.stack([Image.open(io.BytesIO(file)) for file in self.files(count)])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


THUMBNAILS, PHOTOS = Input("thumbnails", (32, 32), "cifar10-wrn", 400), Input("photos", (500, 375), RESNET50, 30)


def samples() -> list[Image.Image]:
    return [Image.fromarray(getattr(skimage.data, name)()) for name in ("astronaut", "chelsea", "coffee")]


# Timing.


def seconds(run: Callable[[], object], least: float = 0.15) -> float:
    """For one call. The first few are not timed, since the last library's idle threads spin for a while."""
    for span in (0.1, least):
        calls, start = 0, time.perf_counter()
        while (taken := time.perf_counter() - start) < span:
            run()
            calls += 1
    return taken / calls


def in_turns(*timers: Callable[[], Any], turns: int = TURNS) -> list[Sequence[Any]]:
    """Each one's results. They take turns, so that a busy moment on the machine slows all."""
    return [*zip(*([timer() for timer in timers] for _ in range(turns)), strict=True)]


def compared(*runs: Callable[[], object], turns: int = TURNS) -> list[Sequence[float]]:
    return in_turns(*(partial(seconds, run) for run in runs), turns=turns)


class Usage(NamedTuple):
    seconds: float
    peak: int


def python(*arguments: str, source: Path = ROOT / "src") -> Usage:
    with open("errors.txt", "w+") as errors:
        command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": str(source)}
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{Path('errors.txt').read_text()}\nThis failed: {' '.join(command)}")
    return Usage(time.perf_counter() - start, 1024 * usage.ru_maxrss)


def command(*arguments: str, source: Path = ROOT / "src") -> Usage:
    shutil.rmtree("out", ignore_errors=True)
    return python("-m", "unperturb", *arguments, "--out", "out", "--device", "cpu", source=source)


def earlier_release() -> Path:
    subprocess.run(["git", "archive", "--output", Path("old.tar").resolve(), EARLIER, "src"], cwd=ROOT, check=True)
    shutil.unpack_archive("old.tar", filter="data")
    compileall.compile_dir("src", quiet=1)
    return Path("src").resolve()


def row(work: str, own: str, ratios: Sequence[float], target: str = "") -> None:
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    print(f"| {work} | {own} | {statistics.median(ratios):.2f}{spread} | {target} |", flush=True)


def time_row(work: str, ours: Sequence[float], theirs: Sequence[float], most: float | None = None) -> None:
    own = statistics.median(ours)
    text = f"{own:.1f} s" if own > 1 else f"{1000 * own:.3g} ms"
    row(work, text, np.divide(ours, theirs), f"at most {most}" if most else "")


def library_rate(given: Input, method: str | None = None) -> Callable[[], float]:
    """A timer of images a second at the best batch size, on tensors that are decoded and resized already."""
    import torch

    from unperturb import load_classifier, load_defence, load_purifier

    torch.set_grad_enabled(False)
    sizes = (1, 4, 16, 64) if given is THUMBNAILS else (1, 4, 16)
    images = given.images(sizes[-1])
    if method is None:
        run = load_purifier(device="cpu")
    else:
        model = load_classifier(given.model, device="cpu")
        run, images = load_defence(method, model, device="cpu"), model.resize(images)
    batch = max(sizes, key=lambda batch: batch / seconds(partial(run, images[:batch]), 1))
    return lambda: batch / seconds(partial(run, images[:batch]), 4)


def rate_row(work: str, ours: Sequence[float], library: Sequence[float], target: str) -> None:
    own = f"{statistics.median(ours):.3g} a second"
    row(f"{work}, against the library's rate", own, np.divide(ours, library), target)


# The parts.


def avx2() -> None:
    os.environ.update(AVX2)  # which the libraries read as they load
    import torch
    import torchvision

    from unperturb import load_purifier

    torch.set_grad_enabled(False)
    layouts = (torch.contiguous_format, torch.channels_last)
    models = [torchvision.models.resnet50().eval().to(memory_format=layout) for layout in layouts]
    purifier = load_purifier(device="cpu")
    for batch in (1, 16):
        images = PHOTOS._replace(size=(224, 224)).images(batch)
        ours, *theirs = compared(*(partial(each, images) for each in (purifier, *models)), turns=3)
        work = f"`auto` at 224 pixels and batch {batch}, against ResNet-50, with AVX2 alone"
        time_row(work, ours, min(theirs, key=statistics.median), 0.25)


def in_python() -> None:
    import torch

    from unperturb import load_classifier, load_defence, load_purifier

    torch.set_grad_enabled(False)
    for given in (THUMBNAILS, PHOTOS):
        model = load_classifier(given.model, device="cpu")
        runs = {"`auto` alone": load_purifier(device="cpu")}
        runs["`auto` with the model"] = load_defence("auto", model, device="cpu")
        runs["The gate with the model"] = load_defence(GATE, model, device="cpu")
        image = model.resize(given.images(1))
        bare, *ours = compared(*(partial(run, image) for run in (model, *runs.values())))
        for name, times in zip(runs, ours, strict=True):
            time_row(f"{name}, on one of the {given.name}, against the model", times, bare)


def in_onnx() -> None:
    import torch

    from unperturb import load_classifier
    from unperturb.cli.app import run
    from unperturb.deploy.onnx.export import open_session

    def exported(*options: str) -> Any:
        with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
            status = run(["export", "--out", "ours.onnx", *options])
        if status:
            raise SystemExit(errors.getvalue())
        return open_session(Path("ours.onnx").read_bytes())

    int8 = ("--precision", "int8")
    for given, name in ((THUMBNAILS, "the model at 32 pixels"), (PHOTOS._replace(model=RESNET18), "ResNet-18")):
        model = load_classifier(given.model, device="cpu")
        image = model.resize(given.images(1))
        torch.onnx.export(model.network, (image,), "bare.onnx", input_names=["images"], dynamo=False)
        gate = exported("--method", GATE, "--classifier", given.model, *int8)  # as after a screen on x86
        cases = {"The exported gate with the model": (gate, 3.0)}
        if given is not THUMBNAILS:
            cases |= {"The exported `auto`": (exported(), 1.0), "The same in int8": (exported(*int8), 1.0)}
        sessions = [open_session(Path("bare.onnx").read_bytes()), *(session for session, _ in cases.values())]
        bare, *ours = compared(*(partial(each.run, None, {"images": image.numpy()}) for each in sessions))
        for (work, (_, most)), times in zip(cases.items(), ours, strict=True):
            time_row(f"{work}, against {name} in ONNX Runtime", times, bare, None if given is THUMBNAILS else most)


def start() -> None:
    timers = partial(command, "purify", PHOTOS.folder(1)), partial(python, "-c", "import torch")
    ours, theirs = ([each.seconds for each in usages[1:]] for usages in in_turns(*timers, turns=TURNS + 1))
    time_row("`unperturb purify` on one photo, against importing torch", ours, theirs, 1.25)


def large() -> None:
    """The picture is a mosaic, since an enlarged photo would be too easy to compress."""
    picture, earlier = Image.new("RGB", (4000, 3000)), earlier_release()
    for corner, photo in zip(product(range(0, 4000, 450), range(0, 3000, 300)), cycle(samples())):
        picture.paste(photo, corner)
    picture.save("large.jpg", quality=92)
    for name, options in (("PNG", ()), ("JPEG", ("--format", "keep"))):
        run = partial(command, "purify", "large.jpg", *options)
        ours, theirs = in_turns(run, partial(run, source=earlier), turns=3)
        work = f"A 12-megapixel JPEG to a {name}, against {EARLIER}"
        time_row(work, [each.seconds for each in ours], [each.seconds for each in theirs], 0.6)
        peak = max(each.peak for each in ours)
        row("Its peak memory, against 1 GB", f"{peak / 1e6:.0f} MB", [peak / MOST_BYTES], "under 1")


def on_folders(name: str) -> None:
    """The rate is that of the files which the larger folder adds, so it leaves out the start."""
    method, runs = GATE if name == "screen" else None, {}
    for given in (THUMBNAILS, PHOTOS):
        options = ("--method", method, "--classifier", given.model) if method else ()
        runs[given] = [partial(command, name, given.folder(times * given.count), *options) for times in (1, 10)]
        few, many = (run() for run in runs[given])  # before this process has loaded torch
        work = f"The peak memory of `{name}` on {10 * given.count:,} {given.name}, against {given.count}"
        row(work, f"{many.peak / 1e6:.0f} MB", [many.peak / few.peak])
    for given, (on_few, on_many) in runs.items():
        fews, library, manys = in_turns(on_few, library_rate(given, method), on_many, turns=3)
        rates = [9 * given.count / (many.seconds - few.seconds) for few, many in zip(fews, manys, strict=True)]
        rate_row(f"`{name}` on {given.name}", rates, library, "at least 0.9" if method else "")


def requests_answered(url: str, files: list[bytes], until: float) -> int:
    """`http.client` takes least from the server's cores."""
    connection, answered = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120), 0
    head, tail = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n', b"\r\n--edge--"
    while time.perf_counter() < until:
        body = head + files[answered % len(files)] + tail
        connection.request("POST", "/classify", body, {"Content-Type": "multipart/form-data; boundary=edge"})
        reply = (response := connection.getresponse()).read()
        if response.status != 200:
            raise SystemExit(f"The server answered {response.status}: {reply!r}")
        answered += 1
    connection.close()
    return answered


def served_rate(url: str, files: list[bytes], span: float) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        counts = [clients.submit(requests_answered, url, files, start + span) for _ in range(CLIENTS)]
    return sum(each.result() for each in counts) / (time.perf_counter() - start)


def serve() -> None:
    os.environ.pop("UNPERTURB_API_KEY", None)
    for given, method in ((THUMBNAILS, "auto"), (PHOTOS, "auto"), (PHOTOS, GATE)):
        options = ["--port=0", "--device=cpu", f"--method={method}", f"--classifier={given.model}"]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-m", "unperturb", "serve", *options], **pipes) as server:
            try:
                if not (url := server.stdout.readline().strip()):
                    raise SystemExit(server.stderr.read())
                served_rate(url, files := given.files(16), 0.5)
                ours, library = in_turns(partial(served_rate, url, files, 4), library_rate(given, method))
            finally:
                server.terminate()
        rate_row(f"`serve` with `{method.partition(',')[0]}` on {given.name}", ours, library, "at least 0.9")


def evaluate() -> None:
    options = ("--preset", "quick", "--data", THUMBNAILS.folder(8), "--classifier", THUMBNAILS.model)
    ours, theirs = (command("evaluate", *options, source=each) for each in (ROOT / "src", earlier_release()))
    time_row(f"A quick `evaluate` of 8 thumbnails, against {EARLIER}'s", [ours.seconds], [theirs.seconds])


PARTS: dict[str, Callable[[], None]] = {
    "avx2": avx2,
    "python": in_python,
    "onnx": in_onnx,
    "start": start,
    "large": large,
    "purify": partial(on_folders, "purify"),
    "screen": partial(on_folders, "screen"),
    "serve": serve,
    "evaluate": evaluate,
}


def run_part(name: str) -> None:
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        PARTS[name]()


def main(*parts: str) -> None:
    """Runs these parts, or else all of them. A ratio is a median, and its range is over the turns."""
    if unknown := set(parts) - set(PARTS):
        raise SystemExit(f"The parts are {', '.join(PARTS)}, and not {', '.join(sorted(unknown))}")
    compileall.compile_dir(ROOT / "src", quiet=1)  # as installing would
    os.environ["PYTHONWARNINGS"] = "ignore"
    print("| Work | Ours | Ratio | Target |\n|---|--:|---|---|", flush=True)
    failed = False
    for name in parts or PARTS:
        (process := multiprocessing.get_context("spawn").Process(target=run_part, args=(name,))).start()
        process.join()
        failed |= bool(process.exitcode)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    cyclopts.run(main)
