"""The command line, the API and a file build the same config, and a mistake in one shows before torch loads."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from toys import save_data, untimed

from unperturb import UnperturbError, evaluate
from unperturb.attacks.registry import ATTACKS
from unperturb.cli.app import app, run
from unperturb.defences.registry import METHODS
from unperturb.tasks.registry import TASKS

pytestmark = pytest.mark.usefixtures("scratch_folder")
BASE = "evaluate --data data.npz --classifier toys:linear"


def stored(out):
    return untimed(json.loads(Path(out, "report.json").read_text())) | {"command": None}


def test_flags_keywords_and_a_file_give_the_same_report(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save("saved.npy", np.load(save_data(count=4))["images"])
    Path("classes.txt").write_text("a\nb")
    options = {
        "adversarial": "~/saved.npy",
        "preset": "quick",
        "classes": "~/classes.txt",
        "sigma": 0.1,
        "steps": 2,
    }
    options |= {"denoiser": "small_models:gaussian", "batch_size": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run([*BASE.split(), *flags, "--method", "ddpm,steps=3", "--out", "~/flags"]) == 0
    evaluate("data.npz", "toys:linear", "ddpm,steps=3", out="~/keywords", **options)
    lines = [f"{name} = {json.dumps(value)}" for name, value in (options | {"steps": 9}).items()]
    Path("options.toml").write_text("\n".join([*lines, 'method = ["ddpm,steps=3"]', 'out = "file"']))
    assert run([*BASE.split(), "--config", "options.toml", "--steps", "2", "--trust-code"]) == 0
    assert stored("flags") == stored("keywords") == stored("file")
    assert list(stored("flags")["attacks"]) == ["pgd-transfer", "pgd-surrogate"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('denoiser = "os:getcwd"', "names code to run"),
        ('method = ["cgdm,features=os:getcwd"]', "names code to run"),
        ('set = ["features=os:getcwd"]', "names code to run"),
        ("trust-code = true", "cannot trust itself"),
        ("cuont = 3", "cuont"),
        ("[evaluate]\ncount = 3", "no tables"),
        ("count = ", "options.toml"),
    ],
)
def test_a_faulty_file_of_options_is_explained(text, message, capsys):
    save_data()
    Path("options.toml").write_text(text)
    assert run([*BASE.split(), "--out", "out", "--config", "options.toml"]) == 2
    assert message in capsys.readouterr().err


def test_debug_shows_the_traceback_of_a_users_mistake():
    with pytest.raises(UnperturbError, match="no such file"):
        run(["--debug", *BASE.split(), "--out", "out"])


MISTAKES = [
    "--data nowhere --classifier cifar10-wrn",
    "--data data.npz --classifier missing.onnx",
    *(
        f"--data data.npz --classifier cifar10-wrn {flag}"
        for flag in (
            "--method best",
            "--method ddpm --sigma -1",
            "--method auto --noise pink",
            "--method no.toml",
            "--method auto --denoiser ./no",
            "--size big",
            "--task cook",
            "--count 0",
            "--device gpu",
            "--precision int3",
            "--classes no.txt",
        )
    ),
]
CHILD = """
import sys
from unperturb.cli.app import run
statuses = {run(line.split()) for line in sys.argv[1:]}
print(statuses, "torch" in sys.modules)
"""


def test_a_mistake_in_a_flag_or_a_path_is_reported_before_torch_loads():
    save_data()
    lines = [
        f"{name} {flags} --out out" for name in ("evaluate", "attack", "tune", "certify") for flags in MISTAKES
    ]
    lines += [
        f"evaluate {MISTAKES[-1].rpartition(' --')[0]} {flag} --out out"
        for flag in ("--eps 8", "--attack pgd", "--preset best")
    ]
    lines += [
        "reproduce purify++/table-99 --data data.npz --out out",
        "reproduce purify++/table-1 --data nowhere --out out",
    ]
    done = subprocess.run([sys.executable, "-c", CHILD, *lines], capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("Error: ")) == ("{2} False\n", len(lines))


@pytest.mark.parametrize(("flag", "registry"), [("--method", METHODS), ("--attack", ATTACKS), ("--task", TASKS)])
def test_help_and_completion_come_from_the_registries(flag, registry):
    parameter = app["evaluate"].assemble_argument_collection().match(flag)[0].parameter
    assert [name for name in registry if name not in parameter.help or name not in parameter.completer(None)] == []
