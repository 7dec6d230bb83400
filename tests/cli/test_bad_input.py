"""Each command against each kind of mistake: the cause is named before the work, and nothing is changed."""

import errno
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from toys import save_data

import unperturb
from unperturb.cli.app import run

MODELS = "--denoiser small_models:gaussian --classifier toys:linear"
RUN = f"--data pictures --out out --count 2 {MODELS}"
ATTACK = "--method one-shot --attack pgd-transfer --steps 1 --draws 1"
TRAIN = "--data pictures --out out --images 4 --batch 2"
COMMANDS = {
    "demo": "--offline --out out --denoiser small_models:gaussian --classifier small_models:brightness",
    "purify": f"pictures --out out {MODELS}",
    "evaluate": f"{RUN} {ATTACK}",
    "attack": f"{RUN} {ATTACK}",
    "tune": f"{RUN} {ATTACK} --try sigma=0.1,0.2",
    "certify": f"{RUN} --draws 10 --guess-draws 2",
    "reproduce mine.toml": RUN,
    "train denoiser": f"{TRAIN} --widths 8 --blocks 1",
    "train classifier": f"{TRAIN} --architecture resnet-8",
    "serve": f"--port 0 {MODELS}",
    "export": f"--out out.onnx {MODELS} --size 8",
}
# An option, a wrong value, and the cause. Each goes to every command that has the option.
FAULTS = [
    ("--data", "gone", "no such file or folder"),
    ("--data", "loop", "no such file or folder"),
    ("--data", "empty", "holds no pictures"),
    ("--data", "cut", "truncated"),
    ("--data", "cut.npz", "cannot read the data cut.npz"),
    ("--data", "~no-such-user/pictures", "no such file or folder"),
    ("--data", "", "after --data is empty"),
    ("--out", "", "after --out is empty"),
    ("--out", "file/out", "cannot write to file"),
    ("--out", "loop/out", "cannot write to loop"),
    ("--out", "dangling/out", "cannot write to dangling"),
    ("--denoiser", "gone", "no such file or folder"),
    ("--denoiser", "cut.pt", "not a whole file"),
    ("--denoiser", "cut-mnist-vp", "cannot read its model.safetensors"),
    ("--denoiser", "cut-config", "cannot read its config.json"),
    ("--denoiser", "someone/model", "the hub says"),
    ("--classifier", "empty", "expected the config.json"),
    ("--classifier", "cut.pt", "not a whole file"),
    ("--classifier", "cut-mnist-lenet", "cannot read its model.safetensors"),
    ("--classifier", "no_such_module:model", "No module named"),
]
STARTED = ("Cost:", "Training for", "Purifying", "Exporting", "Serving", "under PGD")
NO_MEMORY = "[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")


def arguments(command, option=None, value=None):
    words = [*command.split(), *COMMANDS[command].split()]
    if option in words:
        words[words.index(option) + 1] = value + ".onnx" * (
            command == "export" and option == "--out" and value > ""
        )
    elif option:
        words += [option, value]
    return words


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def cut_short(path):
    path.write_bytes(path.read_bytes()[: min(2000, path.stat().st_size // 2)])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    top, bundle = tmp_path_factory.mktemp("inputs"), Path(unperturb.__file__).parent / "models" / "weights"
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)):
        (top / f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(top / f"pictures/{number % 2}/{number}.png")
    shutil.copytree(top / "pictures", top / "cut")
    for name in ("mnist-vp", "mnist-lenet"):
        shutil.copytree(bundle / f"{name}@1", top / f"cut-{name}")
    save_data(top / "cut.npz")
    torch.save({"weight": torch.zeros(999)}, top / "cut.pt")
    for pattern in ("cut/*/*.png", "cut.*", "cut-*/model.safetensors"):
        for path in top.glob(pattern):
            cut_short(path)
    cut_short(shutil.copytree(top / "cut-mnist-vp", top / "cut-config") / "config.json")
    (top / "empty").mkdir()
    (top / "file").write_text("someone's work")
    (top / "loop").symlink_to("loop")
    (top / "dangling").symlink_to("gone")
    (top / "mine.toml").write_text(
        'title = "Mine"\ncolumns = [{ label = "Clean" }]\nrows = [{ label = "Noisy", method = "one-shot" }]'
    )
    return top


@pytest.fixture(autouse=True)
def _among_the_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work", symlinks=True))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize(
    ("command", "option", "value", "cause"),
    [
        (command, *fault)
        for command, usual in COMMANDS.items()
        for fault in FAULTS
        if fault[0] in usual.split()
        and (command, fault[1]) not in [("train denoiser", "cut"), ("train classifier", "cut")]  # found as it reads
    ],
)
def test_a_fault_is_named_before_the_work(command, option, value, cause, capsys):
    before = contents()
    assert run(arguments(command, option, value)) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert not any(words in said for words in STARTED)
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "option", "value", "message"),
    [
        ("certify", "--draws", "0", "Error: draws must be at least 1, not 0"),
        ("certify", "--draws", "4", "Error: no image can be certified"),
        ("train classifier", "--minutes", "1", "Error: give one budget"),
        ("train classifier", "--checkpoint-seconds", "nan", "must be a finite number"),
        ("train classifier", "--data", "cut", "truncated"),
        ("train denoiser", "--recipe", "~no-such-user.toml", "No such file"),
        ("evaluate", "--batch-size", "9" * 30, "at most"),
        ("evaluate", "--size", "9" * 5000, "size must be"),
        ("evaluate", "--classes", "empty", "Is a directory"),
        ("purify", "--set", "sigma=" + "9" * 5000, "setting sigma"),
        ("purify", "--set", "sigma=" + "[" * 5000, "setting sigma"),
        ("demo", "--classifier", "small_models:broken", "cannot attack and purify"),
        ("demo", "--denoiser", "small_models:broken", "cannot attack and purify"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_value_is_explained(command, option, value, message, capsys):
    assert run(arguments(command, option, value)) == 2
    assert message in capsys.readouterr().err


def test_a_name_may_start_with_a_tilde():
    shutil.copy("pictures/0/0.png", "~draft.png")
    assert run(["purify", "~draft.png", "--out", "~results", "--denoiser", "small_models:gaussian"]) == 0
    assert Path("~results/~draft.png").is_file()


def test_nothing_is_written_into_data_with_a_hash_in_its_name(capsys):
    Path("pictures").rename("set#1")
    assert run(shlex.split(f"evaluate --data set#1 --out set#1/run {MODELS} {ATTACK}")) == 2
    assert "inside the data" in capsys.readouterr().err


def test_attack_says_when_it_leaves_the_purifier_out(capsys):
    assert run([*arguments("attack", "--method", "none"), "--dry-run"]) == 0
    assert "the bare model is attacked" in capsys.readouterr().err


@pytest.mark.parametrize("command", [command for command in COMMANDS if command not in ("serve", "export")])
@pytest.mark.parametrize(
    ("fault", "statuses", "message"),
    [(KeyboardInterrupt(), [130], "Stopped"), (RuntimeError(NO_MEMORY), [1, 2], "out of memory")],
    ids=["ctrl-c", "memory"],
)
def test_a_stop_in_the_models_leaves_the_inputs_and_no_partial_file(command, fault, statuses, message, capsys):
    def fail(*_):
        raise fault

    before = contents()
    with torch.nn.modules.module.register_module_forward_pre_hook(fail):
        assert run(arguments(command)) in statuses
    assert message in capsys.readouterr().err
    assert before.items() <= contents().items()
    assert not list(Path().rglob("*.partial"))


def test_ctrl_c_that_a_library_turns_into_its_own_error(monkeypatch):
    def interrupted(*_, **__):
        raise ImportError("initialization failed") from KeyboardInterrupt()

    monkeypatch.setattr("unperturb.data.folders.make_plan", interrupted)
    assert run(arguments("purify")) == 130


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("unperturb.data.folders.make_plan", None)
    with pytest.raises(TypeError):
        run(arguments("purify"))


def test_a_disk_that_fills_names_the_file(monkeypatch, capsys):
    def fill_up(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_up)
    assert run(arguments("demo", "--out", "mine.png")) == 2
    assert "mine.png: No space left" in capsys.readouterr().err


@linux_only
@pytest.mark.parametrize(("stream", "status", "message"), [("stdout", 2, "standard output"), ("stderr", 0, "")])
def test_a_full_log(stream, status, message, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, stream, full)
        assert run(arguments("purify")) == status
    assert message in capsys.readouterr().err


# The cap is set after the imports, whose needs differ from one build of torch to the next.
_CAPPED = """
import re, resource, shlex, sys
import unperturb.evaluation.evaluate, unperturb.deploy.folder, unperturb.training.job, torch._dynamo
from unperturb.cli.app import run
used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 200 * 2**20,) * 2)
for command in sys.argv[1:]:
    print(run(shlex.split(command)))
"""


@linux_only
def test_too_little_memory_and_no_network(tmp_path):
    Image.new("RGB", (4000, 4000)).save("large.jpg")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
    commands = [
        "demo",
        "evaluate --data someone/insects --classifier mnist-lenet --out unused",
        "purify large.jpg --out purified",
        "evaluate --data pictures --classifier cifar10-wrn --size 4096 --out run",
        "train classifier --data pictures --batch 60000 --images 1 --out model",
    ]
    settings = {"HF_ENDPOINT": closed, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    child = subprocess.run(
        [sys.executable, "-c", _CAPPED, *commands],
        env=os.environ | settings | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.stdout.split() == ["2", "2", "1", "2", "2"], child.stderr
    assert [child.stderr.count(words) for words in ("the hub says", "Retrying", "out of memory")] == [2, 0, 3]
