"""The papers' CIFAR-10 experiments at a modest size, the most telling first. The same command resumes.

python benchmarks/papers.py --data CIFAR10 --out DIR [--stage purify++] [--batch-size 1280] [--dry-run]

The data needs a training split, on which sigma is tuned. Other options go to every command as they are.
Several processes may run different stages into one DIR at the same time.
"""

import argparse
import gc
import json
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import filelock
import torch

from unperturb.cli.app import run

SIGMAS = "0.1,0.14,0.18,0.24"
_PAPER = "--count 512 --draws 1"
_BUNDLED = f"{_PAPER} --denoiser diffusion"
_EXACT = "--denoiser diffusion --count 128 --draws 4"
_SHORT = f"{_EXACT} --max-method-steps 5"
# An experiment with its options. One that starts with "tuned/" is that finding from the tuned sigma.
STAGES = {
    "losses": [f"tuned/losses {_PAPER}"],
    "samplers": [f"findings/samplers-cifar10 {_PAPER}"],
    "purify++": [
        f"purify++/table-4 {_PAPER} --skip ADP",
        f"purify++/table-1 {_PAPER}",
        f"purify++/table-8 {_PAPER}",
    ],
    "mani-pure": [f"findings/parts {_PAPER}", f"findings/readings {_PAPER}"],
    "gradients": ["tuned/views --count 64"],
    # Whether a loss comes from the classifier or from the denoiser.
    "other-classifier": [f"tuned/losses {_PAPER}"],
    "other-denoiser": [f"tuned/losses {_PAPER} --denoiser diffusion"],
    "cost": [f"findings/cost {_PAPER} --denoiser diffusion"],
    "transferred": [
        *(f"purify++/table-{number} {_BUNDLED}" for number in (4, 5, 10, 12)),
        f"purify++/table-13 {_BUNDLED} --model wrn-70-16=cifar10-wrn",
    ],
    # In ℓ2, one image that resists takes AutoAttack through thousands of steps. The other column need not wait.
    "autoattack": [f"purify++/table-6 {_BUNDLED} --skip ℓ2", f"purify++/table-6 {_BUNDLED}"],
    "exact": [
        f"mani-pure/ablation-parts {_EXACT}",
        f"findings/steps {_EXACT}",
        f"mani-pure/spectrum-cifar10 {_EXACT}",
        f"mani-pure/table-5 {_SHORT} --skip REAP",
    ],
    "mani-ignored": [
        f"findings/mani-ignored {_EXACT}",
        f"mani-pure/table-10 {_SHORT} --skip REAP --skip AutoAttack",
    ],
    "ablations": [f"mani-pure/ablation-{name} {_EXACT}" for name in ("bands", "gamma")],
    "bpda": ["purify++/table-7 --denoiser diffusion --count 128 --max-method-steps 5 --skip ADP"],
    "attack-steps": [f"mani-pure/figure-6 {_EXACT} --skip DiffPure --skip FreqPure"],
    "rivals": [f"mani-pure/table-8 {_SHORT} --skip AutoAttack"],
    "black-box": [f"purify++/table-3 {_EXACT} --max-method-steps 3 --max-attack-steps 100 --max-eot 4"],
}
# With one step, which costs a fifteenth of Purify++.
TUNE = (
    "tune --classifier cifar10-airbench --denoiser google/ddpm-cifar10-32 --size native --method one-shot "
    f"--try sigma={SIGMAS} --attack pgd-transfer,steps=40,loss=ce,step_size=2/255 --count 256 --draws 1"
)


def call(words: list[str], overrides: list[str]) -> bool:
    """Whether it worked. An option among the `overrides` replaces the command's own, which all have one value."""
    replaced = {place for place, word in enumerate(words) if word.startswith("--") and word in overrides}
    words = [word for place, word in enumerate(words) if not replaced & {place, place - 1}] + overrides
    print(f"\nunperturb {shlex.join(words)}", flush=True)
    start = time.monotonic()
    try:
        status = run(words)
    except Exception:
        traceback.print_exc()
        status = 1
    if status == 130:  # Ctrl-C
        sys.exit(status)
    print(f"{'Failed' if status else 'Finished'} after {time.monotonic() - start:.0f} seconds.", flush=True)
    gc.collect()
    torch.cuda.empty_cache()  # for other processes on the same GPU
    return not status


def tuned_sigma(data: str, out: Path, overrides: list[str]) -> float | None:
    """The first process to ask does the tuning, and any others wait for it."""
    words = [*TUNE.split(), "--data", f"{data}#train", "--out", str(out / "tune")]
    if "--dry-run" in overrides:
        return 0.25 if call(words, overrides) else None  # every sigma costs the same
    out.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(out / ".tuning"):
        if not call(words, overrides):  # as when no sigma holds against the attack
            return None
        return json.loads((out / "tune" / "report.json").read_text())["settings"]["sigma"]


def experiments(stages: list[str], other_classifiers: list[str]) -> Iterator[tuple[Path, str, list[str]]]:
    """Each one's folder, name and options."""
    for stage in stages:
        for name, *options in map(str.split, STAGES[stage]):
            if stage == "other-classifier":
                for spec in other_classifiers:
                    yield Path(stage, Path(spec).stem), name, [*options, "--classifier", spec]
            else:
                yield Path(stage, name), name, options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--stage", action="append", choices=list(STAGES), help="by default, all of them")
    parser.add_argument("--other-classifier", action="append", metavar="SPEC", help="by default, cifar10-wrn")
    arguments, overrides = parser.parse_known_args()
    out, failed = arguments.out, []
    sigma = cache(partial(tuned_sigma, arguments.data, out, overrides))
    stages, others = arguments.stage or list(STAGES), arguments.other_classifier or ["cifar10-wrn"]
    for folder, name, options in experiments(stages, others):
        experiment = name
        if name.startswith("tuned/"):
            if sigma() is None:
                failed.append(folder)
                continue
            file = out / folder.parts[0] / f"{Path(name).name}.toml"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f'based_on = "findings/{file.stem}"\ndefaults.set.sigma = {sigma()}\n')
            experiment = str(file)
        places = ["--data", arguments.data, "--store", str(out / "store"), "--out", str(out / folder)]
        if not call(["reproduce", experiment, *options, *places], overrides):
            failed.append(folder)
    if failed:
        sys.exit(f"These did not finish: {', '.join(map(Path.as_posix, failed))}. The same command resumes them.")


if __name__ == "__main__":
    main()
