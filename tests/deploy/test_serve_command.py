"""`unperturb serve` as a program: how it starts, fails to, and stops."""

import io
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

from unperturb import errors
from unperturb.cli.app import run

CHEAP = ["--denoiser", "small_models:gaussian", "--method", "one-shot"]
pytestmark = pytest.mark.usefixtures("scratch_folder")

WAITING_CLASSIFIER = """
import sys, torch

class Waiting(torch.nn.Module):
    def forward(self, images):
        if images.shape[2] == 9:  # an upload, and not the trial at the start
            print("begun", flush=True)
            sys.stdin.readline()
        return torch.tensor([[0.0, 9.0]]).expand(len(images), 2)
"""
# One process serves twice, as it takes seconds to load torch.
SERVING_TWICE = """
import sys
from unperturb.cli.app import main, run

print(run(sys.argv[1:]), flush=True)
print("stopped", file=sys.stderr, flush=True)
main()
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--port", "70000"], "port must be"),
        (["--queue", "0"], "queue must be at least 1"),
        (["--batch-size", "-1"], "batch size must be at least 1"),
        (["--draws", "10001"], "draws must be at most 10,000"),
        (["--method", "gated", "--classifier", "mnist-lenet"], "run `unperturb screen`"),
        (["--observe"], "needs a --classifier"),
        (["--classes", "names.txt"], "needs a --classifier"),
        (["--log", __file__], "is no log of serve's"),
        (["--port", "0", "--classifier", "mnist-lenet", "--classes", __file__], "but the model has 10"),
        (["--draws", "3"], "--draws needs a --classifier"),
        (["--method", "gated"], "gated gives a model's answers, so it needs a --classifier"),
        (["--method", "guarded", "--classifier", "mnist-lenet", "--port", "0"], "the guard is for images of 32×32"),
        (["--seed", "1"], "Unknown option"),
        (["--port", "0", "--classifier", "small_models:absent"], "cannot load the classifier small_models:absent"),
        (["--port", "0", "--sigma", "-1"], "sigma"),
    ],
)
def test_a_mistake_is_explained(arguments, message, capsys):
    assert run(["serve", *([] if "--method" in arguments else CHEAP), *arguments]) == 2
    assert message in "".join(capsys.readouterr())


def test_a_busy_port_is_found_before_the_models_load(capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert run(["serve", "--port", str(port), "--denoiser", "small_models:absent"]) == 2
    assert f"cannot listen on '127.0.0.1', port {port}" in capsys.readouterr().err


def test_an_empty_key_does_not_leave_the_server_open(monkeypatch, capsys):
    monkeypatch.setenv("UNPERTURB_API_KEY", "")
    assert run(["serve", "--port", "0", "--denoiser", "small_models:absent"]) == 2
    assert "UNPERTURB_API_KEY" in capsys.readouterr().err


@pytest.mark.parametrize(("key", "flags"), [(None, []), ("k", []), (None, ["--no-api-key"])])
def test_listening_beyond_loopback_needs_a_key_or_the_flag(monkeypatch, capsys, key, flags):
    """Loopback stands for a public address, and the missing denoiser stops a server that gets past the check."""
    monkeypatch.setattr("unperturb.deploy.server._is_loopback", lambda _address: False)
    monkeypatch.delenv("UNPERTURB_API_KEY", raising=False)
    if key:
        monkeypatch.setenv("UNPERTURB_API_KEY", key)
    assert run(["serve", "--port", "0", "--denoiser", "small_models:absent", *flags]) == 2
    assert ("small_models:absent" if key or flags else "pass --no-api-key") in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert run(["serve"]) == 2
    assert 'pip install "unperturb[serve]"' in capsys.readouterr().err


def stop_during_two_requests(process, number):
    picture = io.BytesIO()
    Image.new("RGB", (9, 9)).save(picture, "PNG")
    body = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n%b\r\n--b--\r\n'
    body %= picture.getvalue()
    head = b"POST /classify HTTP/1.1\r\nHost: here\r\nX-API-Key: k\r\nContent-Length: %d\r\n" % len(body)
    head += b"Content-Type: multipart/form-data; boundary=b\r\nExpect: 100-continue\r\n\r\n"

    url = httpx.URL(process.stdout.readline().strip())
    address, state = ("127.0.0.1", url.port), psutil.Process(process.pid)
    assert [each.laddr for each in state.net_connections("all") if each.laddr] == [address]
    assert not state.children()
    assert httpx.post(url.join("/classify"), trust_env=False).status_code == 401

    with socket.create_connection(address, 60) as first, socket.create_connection(address, 60) as second:
        for connection in (first, second):
            connection.sendall(head)
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        first.sendall(body)
        assert process.stdout.readline() == "begun\n"
        os.killpg(process.pid, number)  # one request is inside the model, and one is yet to upload
        assert any("Finishing" in line for line in process.stderr)
        second.sendall(body)
        print("\n", file=process.stdin, flush=True)
        for connection in (first, second):
            with connection.makefile("rb") as answer:
                assert answer.read().endswith(b'{"label":"1"}')
    assert process.stdout.readline() == "begun\n"


@pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")
def test_a_stop_signal_finishes_the_requests_under_way():
    Path("waiting.py").write_text(WAITING_CLASSIFIER)
    arguments = ["serve", "--port=0", "--classifier=waiting:Waiting", "--method=bit-depth"]
    with subprocess.Popen(
        [sys.executable, "-c", SERVING_TWICE, *arguments],
        env=os.environ | {"UNPERTURB_API_KEY": "k"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stop_during_two_requests(process, signal.SIGINT)
            assert (process.stdout.readline(), process.stderr.readline()) == ("0\n", "stopped\n")
            stop_during_two_requests(process, signal.SIGTERM)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
    assert set(os.listdir()) <= {"waiting.py", "__pycache__"}
