"""The examples on a page of a manual, today's or a release's."""

import re
import shlex
from pathlib import Path

FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# What the tests put in place of the manual's download and shell variables.
STAND_INS = {
    "timm/resnet18.a1_in1k": "cifar10-wrn",
    "$CIFAR": "--data cifar10/ --classifier resnet56.safetensors",
    "$PHOTOS": "--data photos/ --classifier timm/resnet50.a1_in1k --eps 4/255",
    "$BUNDLED": "--data cifar10/ --denoiser diffusion",
    "$HUB": "--denoiser google/ddpm-cifar10-32",
    "--sigma S": "--sigma 0.5",
}


def blocks(page, *languages):
    found = "\0".join(
        code for language, code in FENCED.findall(page.read_text(encoding="utf-8")) if language in languages
    )
    for name, stand_in in STAND_INS.items():
        found = found.replace(name, stand_in)
    return found.split("\0")


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("unperturb ")]


def run_python(page):
    names = {"__name__": "example"}
    exec("\n".join(blocks(page, "python")), names)
    return names


def save_files(page):
    """A block whose first line is a comment such as `# common.toml` is a file for the reader to save."""
    for code in blocks(page, "python", "toml"):
        if named := re.match(r"# (\w+\.\w+)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
