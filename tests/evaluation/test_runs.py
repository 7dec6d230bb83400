"""Run folders under kills and full disks, and real Dask workers on loopback."""

import contextlib
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import filelock
import psutil
import pytest
import torch
from distributed import LocalCluster
from toys import Linear, save_data, untimed

import unperturb
from unperturb.cli.app import run
from unperturb.evaluation.workers import Workers
from unperturb.parts import GaussianDenoiser

COMMAND = (
    "evaluate --data data.npz --classifier toys:linear --method toys:Dying --method ddpm "
    "--denoiser small_models:gaussian --attack pgd-eot --attack square --attack pgd-transfer "
    "--steps 4 --eot 2 --draws 3 --batch-size 8"
)


def evaluate(options="", out="out"):
    return run(f"{COMMAND} {options} --out {out}".split())


def reports(out="out"):
    tables = [Path(out, name).read_bytes() for name in ("results.csv", "predictions.csv")]
    return [untimed(json.loads(Path(out, "report.json").read_text())), *tables]


def shards():
    return {path: path.stat().st_mtime_ns for path in Path("out/shards").glob("*.npz")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("finished")):
        save_data()
        assert evaluate(out="whole") == 0
        return Path.cwd()


@pytest.fixture
def expected(finished, scratch_folder):
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return reports("whole")


def test_a_killed_run_resumes_to_the_same_report(expected, capsys, fork_server):
    Path("fuse").write_text("100")
    killed = fork_server.Process(target=run, args=([*COMMAND.split(), "--out", "out"],))
    killed.start()
    killed.join()
    before = shards()
    assert (killed.exitcode, Path("out/report.json").exists()) == (-signal.SIGKILL, False)
    assert evaluate() == 0
    assert reports() == expected
    assert {} != before.items() < shards().items()
    assert "Left to do" in capsys.readouterr().err


def test_a_full_disk_loses_nothing(expected, monkeypatch, capsys):
    def fill_up(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        for writes in (0, 10, len(list(Path("whole/shards").iterdir())) - 8):
            room = iter(range(writes))
            assert evaluate() == 2
            assert "No space left on device. The same command resumes" in capsys.readouterr().err
    assert not list(Path("out").rglob("*.partial"))
    assert (evaluate(), reports()) == (0, expected)


def test_a_shard_cut_short_is_made_again(expected):
    path = min(Path("whole/shards").iterdir())
    path.write_bytes(path.read_bytes()[:-30])
    assert (evaluate(out="whole"), reports("whole")) == (0, expected)


def test_other_settings_and_other_data_are_refused(expected, capsys):
    changes = {
        "--eps 4/255": "budgets was ℓ∞ 8/255, and is now ℓ∞ 4/255",
        "--seed 1": "seed was 0",
        "--count 5": "images was 24, and is now 5",
        "--precision float64": "precision was auto",
    }
    for options, message in changes.items():
        assert evaluate(options, out="whole") == 2
        assert message in capsys.readouterr().err
    save_data(count=25)
    assert evaluate("--count 24", out="whole") == 2
    assert "holds a run on other images (the data changed" in capsys.readouterr().err
    assert reports("whole") == expected


@pytest.mark.usefixtures("scratch_folder")
def test_a_model_that_changed_under_the_same_name_and_weights_is_refused():
    def attempt(classifier, method, **settings):
        purifier = unperturb.load_purifier(method, GaussianDenoiser(), **settings)
        return unperturb.evaluate(save_data(), classifier, {"mine": purifier}, ["none"], out="out")

    assert attempt(Linear(), "ddpm") == attempt(Linear(), "ddpm")
    for classifier, method, settings in [
        (Linear(gain=20), "ddpm", {}),
        (Linear(), "mani-pure", {"t": 100}),
        (Linear(), "ddpm", {"lam": 0.5}),
    ]:
        with pytest.raises(unperturb.UnperturbError, match="answered otherwise"):
            attempt(classifier, method, **settings)
    (retrained := Linear()).register_buffer("weight", torch.ones(1))
    with pytest.raises(unperturb.UnperturbError, match=r"\(classifier\D* changed\)"):
        attempt(retrained, "ddpm")


def test_a_folder_that_is_not_ours_to_write_is_left_alone(expected, capsys):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    assert (evaluate(), Path("out/results.csv").read_text()) == (2, "mine")
    with filelock.FileLock("whole/.lock"):
        assert evaluate(out="whole") == 2
    Path("whole/run.json").write_text('{"format_version": 99, "settings": {}}')
    assert evaluate(out="whole") == 2
    errors = capsys.readouterr().err
    assert all(message in errors for message in ("is not from a run", "another run is writing", "newer unperturb"))


@pytest.mark.usefixtures("fork_server")
def test_workers_give_the_same_report_though_one_is_killed(expected):
    Path("spare").write_text(str(os.getpid()))
    Path("fuse").write_text("40")
    assert evaluate("--workers 2") == 0
    assert (Path("fuse").exists(), reports()) == (False, expected)


@pytest.mark.usefixtures("fork_server")
def test_a_scheduler_of_the_users_own(expected, capsys):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        assert (evaluate(f"--scheduler {cluster.scheduler_address}"), reports()) == (0, expected)
        other = "evaluate --data data.npz --classifier toys:unseeded --ignore-labels --out other --scheduler"
        assert run([*other.split(), cluster.scheduler_address]) == 2
    assert "another classifier" in capsys.readouterr().err


def test_local_workers_listen_on_loopback_alone():
    with Workers(count=1) as workers:
        assert list(workers.run(iter([("a", str)]), None, lambda: str)) == [("a", "0")]
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {
            socket.laddr.ip
            for process in family
            for socket in process.net_connections()
            if socket.status == "LISTEN"
        }
    assert hosts == {"127.0.0.1"}
