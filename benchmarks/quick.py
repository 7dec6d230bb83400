"""The time of `evaluate --preset quick` against an earlier commit's, start-up included, with both sets of results.

python benchmarks/quick.py --data LABELLED_PHOTOS [--against 0e2c6e2]
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def timed_run(source: Path, options: list[str], out: Path) -> float:
    command = [sys.executable, "-m", "unperturb", "evaluate", "--preset", "quick", *options, "--out", str(out)]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    for row in json.loads((out / "report.json").read_text())["results"]:
        print(f"  {row['method']:6} {row['attack']:14} {row['accuracy']:4.0%} {' '.join(row['warnings'])}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--classifier", default="timm/resnet18.a1_in1k")
    parser.add_argument("--count", default="8")
    parser.add_argument("--against", default="0e2c6e2")
    arguments = parser.parse_args()
    options = ["--data", arguments.data, "--classifier", arguments.classifier, "--count", arguments.count]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(["git", "archive", arguments.against, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        seconds = {}
        for label, source in (("now", ROOT / "src"), (arguments.against, folder / "src")):
            print(label, flush=True)
            seconds[label] = timed_run(source, options, folder / f"run-{len(seconds)}")
    now, before = seconds.values()
    print(f"{now:.1f} s now, against {before:.1f} s: {now / before:.2f} of the time")


if __name__ == "__main__":
    main()
