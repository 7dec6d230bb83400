"""The papers' CIFAR-10 experiments at a size that a CPU can do, the most telling first. The same command resumes.

python benchmarks/papers.py --data CIFAR10 --out DIR [--stage purify++] [--workers 2] [--dry-run]

The data needs a training split, on which sigma is tuned. Other options go to every command as they are.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path

from unperturb.cli.app import run

SIGMAS = "0.15,0.2,0.25,0.3"
_PAPER = "--count 512 --draws 1"
_EXACT = "--denoiser diffusion --count 128 --draws 4 --max-eot 2"
_SHORT = f"{_EXACT} --max-method-steps 5"
# An experiment with its options. One that starts with "tuned/" is that finding from the tuned sigma.
STAGES = {
    "purify++": [
        f"tuned/losses {_PAPER}",
        f"findings/samplers-cifar10 {_PAPER}",
        f"purify++/table-1 {_PAPER}",
        f"purify++/table-8 {_PAPER}",
        f"purify++/table-4 {_PAPER} --skip ADP",
    ],
    "mani-pure": [f"findings/parts {_PAPER}", f"findings/readings {_PAPER}"],
    "gradients": ["tuned/views --count 64"],
    # Whether a loss comes from the denoiser or from the classifier.
    "other-denoiser": [f"tuned/losses {_PAPER} --denoiser diffusion"],
    "other-classifier": [f"tuned/losses {_PAPER} --classifier cifar10-wrn"],
    "rest": [
        f"findings/cost {_PAPER} --denoiser diffusion",
        *(f"purify++/table-{number} {_PAPER} --denoiser diffusion" for number in (4, 5, 6, 10, 12)),
        f"purify++/table-13 {_PAPER} --denoiser diffusion --model wrn-70-16=cifar10-wrn",
        "purify++/table-7 --denoiser diffusion --count 128 --max-method-steps 5 --skip ADP",
        "purify++/table-3 --denoiser diffusion --count 128 --draws 4 --max-method-steps 3 --max-attack-steps 100 "
        "--max-eot 4",
        *(f"mani-pure/{name} {_EXACT}" for name in ("ablation-parts", "ablation-bands", "ablation-gamma")),
        f"mani-pure/spectrum-cifar10 {_EXACT}",
        f"mani-pure/figure-6 {_EXACT} --skip DiffPure --skip FreqPure",
        f"mani-pure/table-8 {_SHORT} --skip AutoAttack",
        f"mani-pure/table-5 {_SHORT} --skip REAP",
        f"mani-pure/table-10 {_SHORT} --skip REAP --skip AutoAttack",
        f"findings/mani-ignored {_EXACT}",
        "findings/steps --denoiser diffusion --count 128",
    ],
}
TUNE = (
    "tune --classifier cifar10-airbench --denoiser google/ddpm-cifar10-32 --size native --method purify++ "
    f"--try sigma={SIGMAS} --attack pgd-transfer,steps=40,loss=ce,step_size=2/255 "
    "--count 256 --draws 1"
)


def call(words: list[str], overrides: list[str]) -> None:
    """An option among the `overrides` replaces the command's own, which all have one value."""
    replaced = {place for place, word in enumerate(words) if word.startswith("--") and word in overrides}
    words = [word for place, word in enumerate(words) if not replaced & {place, place - 1}] + overrides
    print(f"\nunperturb {shlex.join(words)}", flush=True)
    if status := run(words):
        sys.exit(status)


def tuned_sigma(data: str, out: Path, overrides: list[str]) -> float:
    call([*TUNE.split(), "--data", f"{data}#train", "--out", str(out)], overrides)
    if "--dry-run" in overrides:
        return 0.25  # every sigma costs the same
    if not (settings := json.loads((out / "report.json").read_text())["settings"]):
        sys.exit(f"No sigma of {SIGMAS} held against the attack: see {out / 'report.html'}")
    return settings["sigma"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--stage", action="append", choices=list(STAGES), help="by default, all of them")
    arguments, overrides = parser.parse_known_args()
    out, sigma = arguments.out, None
    for stage in arguments.stage or STAGES:
        for name, *options in map(str.split, STAGES[stage]):
            experiment = name
            if name.startswith("tuned/"):
                sigma = sigma or tuned_sigma(arguments.data, out / "tune", overrides)
                file = out / f"{name}.toml"
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(f'based_on = "findings/{file.stem}"\ndefaults.set.sigma = {sigma}\n')
                experiment = str(file)
            places = ["--data", arguments.data, "--store", str(out / "store"), "--out", str(out / stage / name)]
            call(["reproduce", experiment, *options, *places], overrides)


if __name__ == "__main__":
    main()
