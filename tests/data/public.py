"""What unperturb makes of a picture or a data set, seen through `purify` and `evaluate` alone."""

import csv
import io
import tempfile
import warnings
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn

from unperturb import UnperturbError, evaluate
from unperturb.cli.app import run

NO_LABEL = -1


def command(*arguments):
    """Raises what the command line reports as an error, and issues what it reports as a warning."""
    with redirect_stderr(log := io.StringIO()), redirect_stdout(log):
        status = run([*map(str, arguments)])
    if status:
        raise UnperturbError(log.getvalue())
    for line in log.getvalue().splitlines():
        if line.startswith("Warning: "):
            warnings.warn(line, stacklevel=2)
    return log.getvalue()


def copy_pictures(*arguments):
    """`purify` with a method that changes nothing."""
    return command("purify", *arguments, "--method", "data.public:unchanged")


def unchanged():
    return nn.Identity()


class Picture(NamedTuple):
    pixels: np.ndarray
    alpha: np.ndarray | None
    icc_profile: bytes | None


def read_picture(picture, *flags):
    """The PNG that `purify` writes for a file, or for a file's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(picture, bytes):
            (Path(folder) / "a.png").write_bytes(picture)
            picture = Path(folder) / "a.png"
        copy_pictures(picture, "--out", f"{folder}/out", *flags)
        (data,) = (file.read_bytes() for file in Path(folder, "out").iterdir())
    image = Image.open(io.BytesIO(data))
    if data[24:26] == b"\x10\x04":  # 16-bit grey with alpha, of which Pillow would keep 8 bits
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        values = np.asarray(image).view(">u2")
    else:
        values = np.atleast_3d(image)
    pixels, alpha = (values, None) if values.shape[2] % 2 else (values[..., :-1], values[..., -1])
    return Picture(pixels, alpha, image.info.get("icc_profile"))


class Model(nn.Module):
    """Always answers with its last class."""

    def __init__(self, names, count):
        super().__init__()
        self.labels, self.count = names, count

    def forward(self, images):
        return (1 + images.mean((1, 2, 3))[:, None]) * torch.arange(self.count)


class Data(NamedTuple):
    """`labels` has the model's own answer where an image has no label, and is None if no image has one."""

    ids: list[str]
    labels: list[int | str] | None
    images: list[torch.Tensor]


@mock.patch("unperturb.evaluation.sample.examine_accuracy", mock.Mock())  # these models only guess
def evaluated(spec, model, with_ids=True, **options):
    """What `evaluate` hands to an attack. Its warnings about the data are issued. The ids take a run folder."""
    images, labels = [], []

    def look(model, batch, answers, eps):
        images.extend(batch.clone())
        labels.extend(answers.tolist())
        return batch

    with tempfile.TemporaryDirectory() if with_ids else nullcontext() as out:
        report = evaluate(spec, model, ["none"], {"look": look}, out=out, draws=1, **options)
        lines = Path(out, "predictions.csv").read_text("utf-8-sig").splitlines() if out else []
    ids = [row["id"] for row in csv.DictReader(lines) if row["attack"] == "none"]
    for warning in report["warnings"]:
        if warning["code"] == "input":
            warnings.warn(warning["message"], stacklevel=2)
    return Data(ids, labels if report["data"]["labelled"] else None, images)


def read_data(spec, names=None, classes=10, **options):
    """For a model with these class names, or else this many classes, and one more that stands for no label."""
    meanings = [*(names or range(classes)), NO_LABEL]
    data = evaluated(spec, Model(names and [*names, "no label"], len(meanings)), **options)
    return data._replace(labels=data.labels and [meanings[label] for label in data.labels])
