"""`unperturb serve` over HTTP on loopback, against the library on the same photos, as a ratio within one run.

python benchmarks/serve.py [--photos FOLDER] [--route purify]
"""

import http.client
import io
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import cyclopts
import numpy as np
import psutil
import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

from unperturb import Defended, load_classifier, load_purifier
from unperturb.config.deploy import KEY_VARIABLE
from unperturb.data.pictures.suffixes import SUFFIXES

SIDE, PHOTOS = 224, 64
BATCHES = (1, 2, 4, 8, 16)


def jpegs(folder: Path | None) -> list[bytes]:
    if folder is None:
        photos = [Image.fromarray(getattr(skimage.data, name)()) for name in ("astronaut", "chelsea", "coffee")]
    else:
        paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
        photos = [Image.open(path) for path in paths[:: max(1, len(paths) // PHOTOS)][:PHOTOS]]
    if not photos:
        sys.exit(f"no photos in {folder}")
    files = [io.BytesIO() for _ in photos]
    for photo, file in zip(photos, files, strict=True):
        ImageOps.fit(photo.convert("RGB"), (SIDE, SIDE)).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in islice(cycle(files), PHOTOS)]


@torch.no_grad()
def library_rate(model: nn.Module, images: Tensor, batch: int, seconds: float) -> float:
    """Images a second, on tensors that are already decoded."""
    model(images[:batch])  # to warm up
    done, started, batches = 0, time.perf_counter(), cycle(images.split(batch))
    while (elapsed := time.perf_counter() - started) < seconds:
        done += len(model(next(batches)).cpu())
    return done / elapsed


def client(url: str, files: list[bytes], first: int, until: float) -> list[tuple[int | str, float]]:
    """Each request's status and seconds. This is `http.client`, as the clients share the server's cores."""
    parts, answers = urlsplit(url), []
    connection = http.client.HTTPConnection(parts.netloc, timeout=120)
    head, tail = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n', b"\r\n--edge--"
    for number in count(first):
        if (started := time.perf_counter()) > until:
            break
        try:
            body = head + files[number % len(files)] + tail
            connection.request("POST", parts.path, body, {"Content-Type": "multipart/form-data; boundary=edge"})
            response = connection.getresponse()
            response.read()
        except (OSError, http.client.HTTPException) as error:
            answers.append((type(error).__name__, time.perf_counter() - started))
            break
        answers.append((response.status, time.perf_counter() - started))
    connection.close()
    return answers


def load(
    url: str, files: list[bytes], clients: int, seconds: float, server: psutil.Process
) -> tuple[list[tuple[int | str, float]], float, list[int]]:
    """The answers, the seconds until the last of them, and samples of the server's resident memory."""
    started, memory = time.perf_counter(), []
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, url, files, number, started + seconds) for number in range(clients)]
        while time.perf_counter() < started + seconds:
            memory.append(server.memory_info().rss)
            time.sleep(min(0.1, seconds / 20))
    return [answer for future in futures for answer in future.result()], time.perf_counter() - started, memory


def main(
    *,
    photos: Path | None = None,
    route: Literal["classify", "purify"] = "classify",
    classifier: str = "timm/resnet50.a1_in1k",
    clients: int = 32,
    seconds: float = 60,
    device: str = "auto",
) -> None:
    """The library runs at its best batch size, before and after the server, and the faster run counts."""
    files = jpegs(photos)
    images = torch.stack([to_tensor(Image.open(io.BytesIO(file))) for file in files])
    model: nn.Module = load_purifier(device=device)
    command = [sys.executable, "-m", "unperturb", "serve", "--port=0", f"--device={device}"]
    if route == "classify":
        model = Defended(model, load_classifier(classifier, device=device))
        command.append(f"--classifier={classifier}")
    batch = max(BATCHES, key=lambda batch: library_rate(model, images, batch, seconds / 20))
    before = library_rate(model, images, batch, seconds / 4)

    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not (url := server.stdout.readline().strip()):
                sys.exit("the server did not start")
            process = psutil.Process(server.pid)
            load(f"{url}/{route}", files, clients, seconds / 10, process)  # to warm up
            answers, elapsed, memory = load(f"{url}/{route}", files, clients, seconds, process)
        finally:
            server.terminate()
    after = library_rate(model, images, batch, seconds / 4)

    errors = Counter(status for status, _ in answers if status != 200)
    rate = (len(answers) - errors.total()) / elapsed
    p50, p99 = np.percentile([wait for _, wait in answers], (50, 99))
    quarters = ", ".join(f"{part.max() / 1e6:.0f}" for part in np.array_split(memory, 4))
    print(f"/{route}, {clients} clients for {seconds:g} s, {torch.get_num_threads()} threads")
    print(f"Library: {before:.3g} images a second before and {after:.3g} after, in batches of {batch}")
    print(f"Server: {rate:.3g} images a second, {rate / max(before, after):.0%} of the library's")
    print(f"Requests: {len(answers):,}; errors: {dict(errors) or 0}; p50 {p50:.2f} s; p99 {p99:.2f} s")
    print(f"Peak resident memory in each quarter of the run: {quarters} MB")
    sys.exit(1 if errors or server.returncode else 0)


if __name__ == "__main__":
    cyclopts.run(main)
