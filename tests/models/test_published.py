"""The papers' checkpoints by name. Every address is replaced by that of a server on loopback."""

import hashlib
import io
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from checkpoint_writers import Call, PlainSongUNet, edm_pickle
from torch import nn
from torchvision.transforms import Normalize

from unperturb import UnperturbError, load_classifier, load_defence, load_denoiser, load_purifier
from unperturb.models.architectures.classifiers import SwishWideResNet
from unperturb.models.downloads import fetched
from unperturb.models.specs import CHECKPOINTS, check_spec

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.filterwarnings("ignore:the licence|no hash is known")]
HASHED, UNHASHED = "edm-cifar10", "improved-ddpm-cifar10"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.content`. Each number in `server.cuts` ends one response after so many bytes."""

    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        content, etag = server.content, f'"{hashlib.md5(server.content).hexdigest()}"'
        server.asked.append(asked)
        in_part = asked and server.ranges and self.headers.get("If-Range", etag) == etag
        start = int(asked.removeprefix("bytes=").rstrip("-")) if in_part else 0
        if start >= len(content):
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{len(content)}")
            self.end_headers()
            return
        self.send_response(206 if in_part else server.status)
        if in_part:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        for header in {"Content-Length": len(content) - start, "ETag": etag, "Content-Type": server.kind}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_): ...


@pytest.fixture(scope="module")
def content():
    return edm_pickle(PlainSongUNet(ncsn=False).tensors)


@pytest.fixture
def server(content, scratch_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(content=content, asked=[], cuts=[], ranges=True, status=200, kind="binary/octet-stream")
        for name, real in CHECKPOINTS.items():
            url = f"http://127.0.0.1:{server.server_port}/{name}.pt"
            sha256 = real.sha256 and hashlib.sha256(content).hexdigest()
            monkeypatch.setitem(CHECKPOINTS, name, replace(real, url=url, sha256=sha256))
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


def interrupt(server, name):
    server.cuts = [1000, 0]
    with pytest.raises(UnperturbError, match=r"closed early. The same command resumes it"):
        load_denoiser(name)
    assert not CHECKPOINTS[name].path.exists()


def test_a_name_is_downloaded_once_and_is_the_files_model(server, content, capsys):
    check_spec(HASHED, "denoiser")
    assert server.asked == []
    Path("file.pkl").write_bytes(content)
    x = torch.randn(1, 3, 8, 8)
    for _ in range(2):
        with pytest.warns(UserWarning, match="no commercial use"):
            assert torch.equal(load_denoiser(HASHED)(x, 0.2), load_denoiser("file.pkl")(x, 0.2))
    assert load_purifier(denoiser=HASHED).calls == 5
    assert server.asked == [None]
    printed = capsys.readouterr().err
    assert printed.index("Its licence is CC BY-NC-SA 4.0") < printed.index("100%")


@pytest.mark.parametrize("name", [HASHED, UNHASHED])
def test_a_download_goes_on_where_it_stopped(server, content, name):
    interrupt(server, name)
    server.cuts = [500]
    assert fetched(CHECKPOINTS[name]).read_bytes() == content
    assert server.asked == [None, "bytes=1000-", "bytes=1000-", "bytes=1500-"]


def test_a_server_without_ranges_sends_it_all_again(server, content):
    interrupt(server, HASHED)
    server.ranges = False
    assert fetched(CHECKPOINTS[HASHED]).read_bytes() == content


def test_two_versions_of_a_file_are_never_joined(server):
    interrupt(server, UNHASHED)
    server.content = b"new" * 1000
    assert fetched(CHECKPOINTS[UNHASHED]).read_bytes() == server.content


@pytest.mark.parametrize(("extra", "requests"), [(b"", 1), (b"more", 2)])
def test_a_part_that_is_whole_or_too_long(server, content, extra, requests):
    (path := CHECKPOINTS[HASHED].path).parent.mkdir(parents=True)
    Path(f"{path}.partial").write_bytes(content + extra)
    assert (fetched(CHECKPOINTS[HASHED]).read_bytes(), len(server.asked)) == (content, requests)


def test_a_download_with_another_hash_is_deleted(server, content):
    server.content = content[:-1] + b"x"
    with pytest.raises(UnperturbError, match=f"published file has {CHECKPOINTS[HASHED].sha256}, so it was deleted"):
        load_denoiser(HASHED)
    server.content = content
    load_denoiser(HASHED)
    assert server.asked == [None, None]


def test_a_file_put_in_the_cache_is_verified_and_kept(server):
    (path := CHECKPOINTS[HASHED].path).parent.mkdir(parents=True)
    path.write_bytes(b"mine")
    with pytest.raises(UnperturbError, match=r"has the SHA-256 .* Delete it"):
        load_denoiser(HASHED)
    assert (path.read_bytes(), server.asked) == (b"mine", [])


def test_a_file_without_a_known_hash_says_so_and_runs_no_code(server):
    server.content = pickle.dumps(Call(os.mkdir, "ran"))
    with (
        pytest.warns(UserWarning, match=f"not verified.* {hashlib.sha256(server.content).hexdigest()}"),
        pytest.raises(UnperturbError, match=r"cannot read .*checkpoints.*never run"),
    ):
        load_denoiser(UNHASHED)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("change", "message"), [({"status": 404}, "404"), ({"kind": "text/html"}, "a web page")])
def test_a_failure_says_where_the_file_can_be_put(server, change, message):
    vars(server).update(change)
    with pytest.raises(UnperturbError, match=f"{message}.*put the file at .*{UNHASHED}.pt yourself"):
        load_denoiser(UNHASHED)
    assert not CHECKPOINTS[UNHASHED].path.exists()


def test_workers_that_ask_at_once_share_one_download(server):
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(fetched, [CHECKPOINTS[HASHED]] * 3))) == len(server.asked) == 1


def test_the_robust_wide_resnet_is_read_as_its_authors_save_it(server):
    """They wrap it twice, and keep the averaged weights, which they evaluate, beside the last ones."""
    averaged, last = (nn.DataParallel(nn.Sequential(SwishWideResNet(10, 1, 10))).cpu().eval() for _ in range(2))
    stored = {"model_state_dict": averaged.state_dict(), "unaveraged_model_state_dict": last.state_dict()}
    assert "module.0.layer.2.block.0.batchnorm_1.weight" in stored["model_state_dict"]
    torch.save(stored, file := io.BytesIO())
    server.content, name, images = file.getvalue(), "wang2023-wrn-28-10", torch.rand(2, 3, 32, 32)
    with pytest.raises(UnperturbError, match="it is a classifier, not a denoiser"):
        load_denoiser(name)
    check_spec(name, "classifier")
    assert server.asked == []
    expected = averaged.module(Normalize((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))(images))
    torch.testing.assert_close(load_classifier(name)(images), expected)
    defence = load_defence("guarded", lambda x: x.flatten(1)[:, :10], guard=name, bonus=0)
    torch.testing.assert_close(defence(images), expected)


def test_nothing_is_downloaded_for_a_classifier_or_beside_a_file_of_that_name(server, content):
    with pytest.raises(UnperturbError, match="it is a denoiser"):
        load_classifier(HASHED)
    Path(HASHED).write_bytes(content)
    load_denoiser(HASHED)
    assert server.asked == []
