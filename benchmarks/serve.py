"""`unperturb serve` over HTTP on loopback. Each figure is a ratio within one run.

python benchmarks/serve.py [--photos FOLDER] [--route purify] [--precision float32]
"""

import http.client
import io
import os
import subprocess
import sys
import threading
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
from unperturb.data.decoding import SUFFIXES
from unperturb.deploy.options import KEY_VARIABLE, ServeConfig

SIDE, PHOTOS = 224, 64
LARGE = (1600, 1200)
BATCHES = (1, 2, 4, 8)
ROUNDS = 3

Answers = list[tuple[int | str, float]]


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


def enlarged(jpeg: bytes) -> bytes:
    file = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize(LARGE).save(file, "JPEG", quality=90)
    return file.getvalue()


@torch.no_grad()
def library_rate(model: nn.Module, images: Tensor, batch: int, seconds: float) -> float:
    """Images a second, on tensors that are already decoded."""
    model(images[:batch])  # to warm up
    done, started, batches = 0, time.perf_counter(), cycle(images.split(batch))
    while (elapsed := time.perf_counter() - started) < seconds:
        done += len(model(next(batches)).cpu())
    return done / elapsed


def client(url: str, files: list[bytes], first: int, until: float) -> Answers:
    """The status and seconds of one request or more. `http.client` takes least from the server's cores."""
    parts, answers = urlsplit(url), []
    connection = http.client.HTTPConnection(parts.netloc, timeout=120)
    head, tail = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n', b"\r\n--edge--"
    for number in count(first):
        if (started := time.perf_counter()) > until and answers:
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
) -> tuple[Answers, float, list[int]]:
    """The answers, the seconds until the last of them, and samples of the server's resident memory."""
    started, memory = time.perf_counter(), []
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, url, files, number, started + seconds) for number in range(clients)]
        while time.perf_counter() < started + seconds:
            memory.append(server.memory_info().rss)
            time.sleep(min(0.1, seconds / 20))
    return [answer for future in futures for answer in future.result()], time.perf_counter() - started, memory


def waits(answers: Answers, status: int = 200) -> list[float]:
    return [seconds for found, seconds in answers if found == status]


def errors(answers: Answers, *allowed: int) -> Counter[int | str]:
    return Counter(status for status, _ in answers if status not in (200, *allowed))


def beside_a_photo(url: str, route: str, files: list[bytes], seconds: float) -> Counter[int | str]:
    """One client's small requests, by turns alone and while another client keeps a large /purify under way."""
    photo, alone, beside, photos = [enlarged(files[0])], [], [], []
    idle = client(f"{url}/purify", photo, 0, 0)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(ROUNDS):
            alone += client(f"{url}/{route}", files, 0, time.perf_counter() + seconds / ROUNDS)
            until = time.perf_counter() + seconds / ROUNDS
            large = pool.submit(client, f"{url}/purify", photo, 0, until)
            while not large.done():  # to the end of the last photo, whose encoding must count too
                beside += client(f"{url}/{route}", files, len(beside), time.perf_counter() + 0.5)
            photos += large.result()
    if failed := errors(idle + alone + beside + photos):
        print(f"Errors with one client and a photo: {dict(failed)}")
        return failed
    before, after = (np.percentile(waits(answers), (50, 99)) for answers in (alone, beside))
    for name, answers, (p50, p99) in (("alone", alone, before), ("beside a photo", beside, after)):
        print(f"One client {name}: {len(answers):,} requests, p50 {1000 * p50:.0f} ms, p99 {1000 * p99:.0f} ms")
    print(f"A 1.9-megapixel /purify multiplies their p99 by {after[1] / before[1]:.2f}")
    print(f"The photo takes {idle[0][1]:.1f} s on an idle server, and {np.median(waits(photos)):.1f} s beside them")
    return failed


def under_load(answers: Answers, memory: list[int], clients: int) -> Counter[int | str]:
    p50, p99 = np.percentile([wait for _, wait in answers], (50, 99))
    failed, peaks = errors(answers), [part.max() / 1e6 for part in np.array_split(memory, 4)]
    print(f"{clients} clients: {len(answers):,} requests, p50 {p50:.2f} s, p99 {p99:.2f} s")
    print(f"Errors: {dict(failed) or 0}")
    quarters = ", ".join(f"{peak:.0f}" for peak in peaks)
    print(f"Peak memory in each quarter: {quarters} MB. The last is {peaks[-1] / peaks[0]:.2f} times the first")
    return failed


def past_the_limit(url: str, files: list[bytes]) -> Counter[int | str]:
    """Twice as many requests as the queue holds, all at once."""
    clients = 2 * ServeConfig().queue
    ready = threading.Barrier(clients)

    def once(number: int) -> Answers:
        ready.wait()
        return client(url, files, number, 0)

    with ThreadPoolExecutor(clients) as pool:
        answers = [answer for each in pool.map(once, range(clients)) for answer in each]
    refused, failed = waits(answers, 503), errors(answers, 503)
    slowest = f", the slowest after {1000 * max(refused):.0f} ms" if refused else ""
    print(f"{clients} requests at once: {len(refused)} refused with 503{slowest}; errors: {dict(failed) or 0}")
    return failed


def main(
    *,
    photos: Path | None = None,
    route: Literal["classify", "purify"] = "classify",
    classifier: str = "timm/resnet50.a1_in1k",
    clients: int = 32,
    seconds: float = 20,
    precision: str = "auto",
    device: str = "auto",
) -> None:
    """The library runs at its best batch size, before and after the server, and the faster run counts.

    Args:
        seconds: How long each of the three main parts lasts: one client alone, beside a photo, and many clients.
    """
    files = jpegs(photos)
    images = torch.stack([to_tensor(Image.open(io.BytesIO(file))) for file in files])
    model: nn.Module = load_purifier(precision=precision, device=device)
    command = [
        sys.executable,
        "-m",
        "unperturb",
        "serve",
        "--port=0",
        f"--device={device}",
        f"--precision={precision}",
    ]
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
            print(f"Small requests are photos of {SIDE} pixels, sent to /{route}")
            process = psutil.Process(server.pid)
            load(f"{url}/{route}", files, clients, seconds / 10, process)  # to warm up
            answers, elapsed, memory = load(f"{url}/{route}", files, clients, seconds, process)
            failed = under_load(answers, memory, clients)
            failed += beside_a_photo(url, route, files, seconds)
            failed += past_the_limit(f"{url}/{route}", files)
        finally:
            server.terminate()
    after = library_rate(model, images, batch, seconds / 4)

    rate = len(waits(answers)) / elapsed
    print(f"Library: {before:.3g} images a second before and {after:.3g} after, in batches of {batch}")
    print(
        f"Server, {clients} clients: {rate:.3g} images a second, {rate / max(before, after):.0%} of the library's"
    )
    sys.exit(1 if failed or server.returncode else 0)


if __name__ == "__main__":
    cyclopts.run(main)
