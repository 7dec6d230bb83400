"""What the wheel and the sdist hold, and that an installed copy works alone and offline.

INSTALL_FROM lists the ways to install: by default "wheel", and under `make test-installs` also "sdist" and "git".
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from unperturb import UnperturbError, evaluate, integrations, load_classifier
from unperturb.cli.app import run
from unperturb.data.decoding import read_picture
from unperturb.models.specs import FOLDER

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SOURCES = (
    "src",
    "tests",
    "docs",
    "benchmarks",
    "recipes",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "Makefile",
    "mkdocs.yml",
)
JUNK = ("notes.txt", "photos/cat.png", "out/a.png", "src/unperturb/__pycache__/a.pyc", "src/unperturb/.DS_Store")
# Runs as each child process starts. A refusal is also written down, since a library might swallow the error.
GUARD = """
import atexit, sys

def note(name, line):
    with open(name, "a") as file:
        print(line, file=file)

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"):
        note("refused.txt", event)
        raise OSError("the network is off")

def note_modules():
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "unperturb":
            note("modules.txt", module.__file__)

sys.addaudithook(refuse)
atexit.register(note_modules)
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


class Built:
    """From a copy of the checkout with some litter in it. `build` makes the wheel from the sdist."""

    def __init__(self, folder):
        copy = folder / "checkout"
        copy.mkdir()
        for name in SOURCES:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
            else:
                shutil.copy(ROOT / name, copy)
        shutil.copy(ROOT / ".gitignore", copy)
        self.sources, self.package = files_in(copy), files_in(copy / "src")
        for name in JUNK:
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).touch()
        output_of(sys.executable, "-m", "build", "--outdir", folder, copy)
        (self.wheel,), (self.sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")


class Installed:
    """An environment of its own that borrows this one's libraries, since torch takes gigabytes."""

    def __init__(self, folder, source):
        self.prefix = folder
        venv.create(folder, symlinks=True)
        pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "--disable-pip-version-check")
        output_of(*pip, "install", "--no-deps", "--no-cache-dir", "--no-compile", source)
        (self.site,) = folder.glob("lib/*/site-packages")
        (self.site / "offline_guard.py").write_text(GUARD)
        # A folder named here has its own .pth files ignored, so the editable checkout stays out.
        (self.site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\nimport offline_guard\n")

    def __call__(self, *command):
        """In the working folder, which is also an empty home, and so an empty cache."""
        path = f"{self.prefix / 'bin'}{os.pathsep}{os.defpath}"
        variables = {"PATH": path, "HOME": os.getcwd(), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        if libraries := os.environ.get("LD_LIBRARY_PATH"):  # some builds of Python need it to start
            variables["LD_LIBRARY_PATH"] = libraries
        return output_of(*command, env=variables)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module", params=os.environ.get("INSTALL_FROM", "wheel").split())
def installed(request, built, tmp_path_factory):
    source = f"git+{ROOT.as_uri()}" if request.param == "git" else getattr(built, request.param)
    return Installed(tmp_path_factory.mktemp(request.param), source)


def test_the_wheel_holds_the_package_and_nothing_else(built):
    with zipfile.ZipFile(built.wheel) as wheel:
        names = set(wheel.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == built.package
    assert any(name.endswith("/LICENSE") for name in metadata)

    models = {
        f"models/weights/{model.name}/{file}"
        for model in FOLDER.iterdir()
        for file in ("config.json", "model.safetensors", "README.md")
    } - {
        f"models/weights/default@{version}/model.safetensors" for version in (2, 3)
    }  # each stands for two other models
    data = {name.removeprefix("unperturb/") for name in names - metadata if not name.endswith(".py")}
    experiments = {name for name in data if re.fullmatch(r"evaluation/experiments/bundled/.*\.toml", name)}
    templates = {name for name in data if name.endswith(".jinja")}
    assert built.wheel.stat().st_size < 45_000_000
    assert experiments
    assert templates
    records = {name for name in data if re.fullmatch(r"models/weights/.*/training\.json", name)}  # of snapshots
    assert data == {"py.typed", *records, *models, *experiments, *templates}


def test_the_sdist_holds_the_sources_and_nothing_else(built):
    with tarfile.open(built.sdist) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} == {*built.sources, "PKG-INFO"}


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("program", ["unperturb", "python -m unperturb"])
def test_an_installed_copy_purifies_offline(installed, program):
    clean = skimage.data.chelsea()[100:148, 150:214].astype(float)
    noisy = (clean + np.random.default_rng(0).choice([-16, 16], clean.shape)).clip(0, 255)
    Image.fromarray(noisy.astype(np.uint8)).save("cat.png")
    installed(*program.split(), "purify", "cat.png", "--out", "clean", "--seed", "0")
    assert np.abs(np.array(Image.open("clean/cat.png")) - clean).mean() < 0.7 * np.abs(noisy - clean).mean()
    assert installed(*program.split(), "--version").strip() == PROJECT["version"]

    assert not Path("refused.txt").exists()
    modules = [Path(line) for line in Path("modules.txt").read_text().splitlines()]
    assert installed.site / "unperturb/purify/purifier.py" in modules
    assert all(module.is_relative_to(installed.site) for module in modules)


@pytest.mark.usefixtures("scratch_folder")
def test_the_guard_refuses_a_connection(installed):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(AssertionError, match="network is off"):
        installed("python", "-c", f"import socket; socket.socket().connect({server.getsockname()})")
    assert Path("refused.txt").read_text() == "socket.connect\n"


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_and_options(installed):
    def completions(line):
        script = f"""
            source ~/.bashrc
            COMP_LINE="{line}" COMP_POINT={len(line)} COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
            "$(complete -p unperturb | sed -E 's/.*-F ([^ ]+).*/\\1/')"
            echo "${{COMPREPLY[@]}}"
        """
        return installed("bash", "-c", script).split()

    installed("unperturb", "--install-completion", "--shell", "bash")
    assert completions("unperturb pur") == ["purify"]
    assert completions("unperturb purify --deno") == ["--denoiser"]
    assert completions("unperturb train den") == ["denoiser"]


@pytest.mark.usefixtures("scratch_folder")
def test_importing_the_integrations_needs_no_other_library(installed):
    code = "import sys, unperturb.integrations; print(*{'art', 'torch', 'torchvision'} & sys.modules.keys())"
    assert installed("python", "-c", code).strip() == ""


def _transformers_model():
    Path("config.json").write_text('{"model_type": "resnet"}')
    load_classifier(".")


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("art", "art", lambda: integrations.ARTPreprocessor),
        ("open_clip", "clip", lambda: load_classifier("open_clip/RN50")),
        ("distributed", "dask", lambda: evaluate("torchvision/MNIST", "mnist-lenet", workers=2)),
        ("pillow_heif", "heic", lambda: read_picture(Path(__file__).parent / "data/heif/alpha.heic")),
        ("transformers", "transformers", _transformers_model),
    ],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, extra, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnperturbError, match=re.escape(f'needs {module}: pip install "unperturb[{extra}]"')):
        use()
    assert extra in PROJECT["optional-dependencies"]


@pytest.mark.usefixtures("scratch_folder")
def test_a_command_says_so_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    Image.new("RGB", (8, 8)).save("a.png")
    assert run(["purify", "a.png", "--out", "clean", "--classifier", "open_clip/RN50"]) == 2
    assert capsys.readouterr().err.endswith('pip install "unperturb[clip]"\n')
