"""Runs exported files under OpenVINO, in a new environment without torch, and compares their answers with torch's.

python benchmarks/second_runtime.py

It downloads OpenVINO from the package index. The exit status is 1 if a flag differs, or a logit by too much.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import cyclopts
import numpy as np
import skimage.data
import torch
from torchvision.transforms.functional import to_tensor

from unperturb import Key, attack, load_classifier, load_defence
from unperturb.cli.app import run

IN_OPENVINO = """
import importlib.util, sys
import numpy, openvino
assert importlib.util.find_spec("torch") is None
model, inputs, outputs = sys.argv[1:]
compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
found = compiled(dict(numpy.load(inputs)))
numpy.savez(outputs, **{output.any_name: values for output, values in found.items()})
"""
GATE = "gated,max_collapse=10,max_correction=2"
CASES = (("auto", "float32"), (GATE, "int8"))
# Of the largest logit. Runtimes round int8 differently, so there a close call may go either way.
TOLERANCES = {"float32": 0.002, "int8": 0.1}


def crops(side: int) -> torch.Tensor:
    """Twelve squares from scikit-image's photos."""
    photos = (skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut())
    squares = [torch.nn.functional.interpolate(to_tensor(each)[None], 2 * side, mode="area")[0] for each in photos]
    return torch.stack([part for each in squares for half in each.chunk(2, 1) for part in half.chunk(2, 2)])


def main(*, classifier: str = "cifar10-wrn") -> None:
    """The clean images are larger than the classifier takes, so the file resizes them."""
    model = load_classifier(classifier, device="cpu")
    large = crops(model.preprocessing.size[0] * 3 // 2)
    clean = model.resize(large)
    batches = (large, attack("pgd-eot", model, clean, model(clean).argmax(1), steps=10, key=Key(0)))
    rows, agree = [], True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        venv.create(folder / "venv", with_pip=True)
        python = str(folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python")
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "numpy", "openvino"], check=True
        )
        files = [str(folder / name) for name in ("model.onnx", "inputs.npz", "outputs.npz")]
        for method, precision in CASES:
            options = ["--method", method, "--precision", precision, "--classifier", classifier, "--noise-input"]
            if status := run(["export", "--out", files[0], *options]):
                raise SystemExit(status)
            defence = load_defence(method, model, precision=precision, device="cpu")
            for name, images in zip(("clean", "attacked"), batches, strict=True):
                resized, key = model.resize(images), Key(1)
                keys = [key.fold("faint")] * defence.screens + [key.fold(0).fold("noise")]
                np.savez(files[1], images=images, noise=torch.stack([each.normal(resized) for each in keys], 1))
                subprocess.run([python, "-I", "-c", IN_OPENVINO, *files], check=True)
                found, expected = dict(np.load(files[2])), defence.decide(resized, key)
                logits = expected.outputs.numpy()
                same = [found["logits"].argmax(1) == logits.argmax(1)]
                same += [found["flagged"] == expected.flagged.numpy()] if defence.screens else []
                gap = np.abs(found["logits"] - logits).max() / np.abs(logits).max()
                agree &= bool(gap <= TOLERANCES[precision] and all(each.all() for each in same[1:]))
                counts = [f"{each.sum()} of {len(each)}" for each in same] + [""]
                export = f"`{method.partition(',')[0]}` in {precision}"
                rows.append(f"| {export} | {name} | {counts[0]} | {counts[1]} | {gap:.1e} |")
    print("| Export | Images | Same class | Same flag | Largest difference, of the largest logit |")
    print("|---|---|--:|--:|--:|", *rows, sep="\n")
    raise SystemExit(0 if agree else 1)


if __name__ == "__main__":
    cyclopts.run(main)
