"""A real server on loopback, in this process, so that the tests can hold its model still and see its batches."""

import hashlib
import io
import json
import socket
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from small_models import Brightness, gaussian
from torch import nn

from unperturb import Defended, Key, load_defence, load_purifier
from unperturb.defences.adapter import as_preprocessor
from unperturb.deploy.options import ServeConfig
from unperturb.deploy.pipeline import Pipeline, Query
from unperturb.deploy.server import Server, listen, reserved
from unperturb.models.classifier import Classifier, Preprocessing
from unperturb.purify.tiling import Tiled
from unperturb.runtime.precision import has_int8

KEY = "s3cret"
CONFIG = ServeConfig(
    reply="full", draws=3, batch_size=8, queue=7, max_bytes=50_000, max_pixels=10_000, max_purified_pixels=2_500
)
POISON = 77


class Inverter(nn.Module):
    """A purifier whose result is known. It fails on one grey level, and waits while it is not `free`."""

    def __init__(self):
        super().__init__()
        self.shapes, self.free = [], threading.Event()
        self.free.set()

    def forward(self, images):
        self.shapes.append(tuple(images.shape))
        assert self.free.wait(60)
        if ((255 * images).round() == POISON).flatten(1).all(1).any():
            raise RuntimeError("private reason")
        return 1 - images


class Running:
    def __init__(self, server, url, client, purifier, log):
        self.server, self.url, self.client, self.purifier, self.log = server, url, client, purifier, log

    def post(self, route, picture, **options):
        return self.client.post(route, files={"image": ("a.png", picture)}, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == f"unperturb_{name}" and each.labels == labels)

    @contextmanager
    def held(self):
        """The model is busy with one request. Yields a function that queues another, and returns its future."""

        def enqueue(route, data):
            waiting = self.server.batcher.waiting
            future = pool.submit(self.post, route, data)
            until(lambda: self.server.batcher.waiting > waiting)
            return future

        self.purifier.free.clear()
        with ThreadPoolExecutor(10) as pool:
            try:
                first = pool.submit(self.post, "/purify", flat(0))
                until(lambda: self.purifier.shapes)
                self.purifier.shapes.clear()
                yield enqueue
            finally:
                self.purifier.free.set()
        assert first.result().status_code == 200

    def begin(self, length, body=b""):
        """A request that has sent `body`, and promised `length` bytes."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)
        head = f"POST /purify HTTP/1.1\r\nHost: here\r\nX-API-Key: {KEY}\r\nContent-Length: {length}\r\n"
        connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode() + body)
        return connection


@contextmanager
def running(purifier, classifier, config=CONFIG, api_key=KEY):
    log = []
    defence = classifier and Defended(purifier, classifier)
    with serving(
        Pipeline(as_preprocessor(purifier), defence, log.append), config, api_key, purifier, log
    ) as server:
        yield server


@contextmanager
def serving(pipeline, config=CONFIG, api_key=KEY, purifier=None, log=None):
    server = Server(pipeline, config, api_key)
    with reserved("127.0.0.1", 0) as listener:
        url = listen(listener)
        thread = threading.Thread(target=server.serve, args=(listener,), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, headers={"X-API-Key": KEY}, timeout=60, trust_env=False) as client:
                yield Running(server, url, client, purifier, log)
        finally:
            server.stop()
            thread.join(60)
    assert not thread.is_alive()
    assert not server.batcher.waiting


@pytest.fixture(scope="module")
def shared():
    preprocessing = Preprocessing(size=(8, 8), resize=8, mean=(0, 0, 0), std=(1, 1, 1))
    with running(Inverter(), Classifier(Brightness(), preprocessing, Brightness.labels)) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.purifier.shapes.clear()
    shared.log.clear()
    return shared


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def flat(level, height=8, width=8):
    return encoded(np.full((height, width, 3), level, np.uint8))


def speckled(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def claiming(side):
    """A PNG whose header gives a size that its data does not fill."""
    data, header = flat(0), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def form(data):
    return b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + data + b"\r\n--b--\r\n"


def pixels_of(response):
    assert (response.status_code, response.headers["Content-Type"]) == (200, "image/png")
    return np.asarray(Image.open(io.BytesIO(response.content)))


@pytest.mark.parametrize("pixels", [speckled(9, 21, 3), speckled(1, 5), speckled(6, 7, dtype=np.uint16)])
def test_purify_returns_the_purifiers_pixels(server, pixels):
    assert np.array_equal(pixels_of(server.post("/purify", encoded(pixels))), ~pixels)


@pytest.mark.parametrize("is_mask", [False, True])
def test_a_picture_is_turned_upright_and_its_alpha_is_purified_unless_it_is_a_mask(server, is_mask):
    pixels, exif = speckled(5, 8, 4), Image.Exif()
    pixels[..., 3] = 255 * (pixels[..., 3] > 99) if is_mask else pixels[..., 3]
    exif[0x0112] = 6
    result, upright = pixels_of(server.post("/purify", encoded(pixels, exif=exif))), np.rot90(pixels, -1)
    assert np.array_equal(result, np.dstack([~upright[..., :3], upright[..., 3]]) if is_mask else ~upright)


def test_a_nearly_solid_alpha_is_not_taken_for_a_dark_picture():
    alpha = 232 + speckled(32, 32) % 4
    with running(load_purifier("one-shot", gaussian(), sigma=0.1, by_exposure=True), None) as server:
        assert pixels_of(server.post("/purify", encoded(np.dstack([0 * alpha, alpha]))))[..., 1].std() > 5


def test_classify_purifies_at_the_classifiers_size_for_each_draw(server):
    verdict = server.post("/classify", flat(131, 70, 90)).json()
    confidence = round(torch.tensor(80 * (131 / 255 - 0.5)).sigmoid().item(), 2)
    assert verdict == {"index": 0, "label": "dark", "confidence": confidence, "votes": 3, "draws": 3}
    assert server.purifier.shapes == [(1, 3, 8, 8)] * 3


def test_waiting_requests_share_batches_and_get_their_own_answers(server):
    with server.held() as enqueue:
        cases = [(10, 4, 6), (20, 9, 5), (30, 4, 6)]
        pictures = [enqueue("/purify", flat(*case)) for case in cases]
        verdicts = [enqueue("/classify", flat(*case)) for case in [(0, 30, 20), (255, 8, 8), (0, 5, 50)]]
    for (level, *size), picture in zip(cases, pictures, strict=True):
        assert np.array_equal(pixels_of(picture.result()), np.full((*size, 3), 255 - level))
    assert [verdict.result().json()["index"] for verdict in verdicts] == [1, 0, 1]
    assert server.purifier.shapes == [(2, 3, 4, 6), (1, 3, 9, 5), *[(3, 3, 8, 8)] * 3]


def test_an_image_that_fails_the_model_fails_alone(server):
    with server.held() as enqueue:
        futures = [enqueue("/purify", flat(level)) for level in (10, POISON, 30)]
    before, bad, after = (future.result() for future in futures)
    assert server.purifier.shapes[0] == (3, 3, 8, 8)
    assert (pixels_of(before).mean(), bad.status_code, pixels_of(after).mean()) == (245, 500, 225)
    assert "private" not in bad.text
    assert server.log == ["Failed on an image of shape (3, 8, 8): private reason"]


def test_a_bug_of_ours_is_logged_with_its_traceback_and_the_server_goes_on(server, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("unperturb.deploy.pipeline.count_votes", lambda _: {}["private bug"])
        answer = server.post("/classify", flat(0))
    assert (answer.status_code, server.log) == (500, [])
    assert "private" not in answer.text
    assert any(record.exc_info and record.exc_info[0] is KeyError for record in caplog.records)
    assert server.post("/classify", flat(0)).status_code == 200


def test_a_full_queue_refuses_without_the_model_and_recovers(server):
    with server.held() as enqueue:
        futures = [enqueue("/purify", flat(0)) for _ in range(CONFIG.queue - 1)]
        refused = server.post("/classify", flat(0))
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert server.client.get("/health").json() == {"status": "ok"}
        assert (server.metric("queue_length"), server.metric("requests_under_way")) == (6, 7)
    assert {future.result().status_code for future in futures} == {200}
    assert server.post("/classify", flat(0)).status_code == 200


def test_bad_pictures_are_refused_while_the_model_is_busy(server):
    cases = [
        ("/classify", b"", 400),
        ("/classify", b"not a picture", 400),
        ("/purify", encoded(speckled(40, 40, 3), "JPEG")[:900], 400),
        ("/purify", flat(0, 50, 51), 413),
        ("/classify", flat(0, 100, 101), 413),
        ("/classify", claiming(10_000), 413),
        ("/classify", claiming(50_000), 413),
        ("/classify", bytes(CONFIG.max_bytes), 413),
    ]
    with server.held():
        answers = [server.post(route, data) for route, data, _ in cases]
    assert [answer.status_code for answer in answers] == [status for *_, status in cases]
    assert all(isinstance(answer.json()["detail"], str) for answer in answers)
    assert server.post("/purify", flat(0, 50, 50)).status_code == 200


def test_length_is_limited_whether_or_not_it_is_stated(server):
    for length, status in [(10**12, b"413"), ("0" * 5000 + "999999", b"400")]:
        with server.begin(length) as connection:
            assert connection.recv(12) == b"HTTP/1.1 " + status
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    for data, status in [(flat(0), 200), (bytes(CONFIG.max_bytes), 413)]:
        assert server.client.post("/purify", content=iter([form(data)]), headers=headers).status_code == status


def test_nothing_but_a_file_is_accepted(server):
    url = f"{server.url}/health"
    assert server.post("/purify", flat(0), params={"seed": 1}).status_code == 422
    assert server.post("/purify", flat(0), data={"seed": "1"}).status_code == 422
    assert server.client.post("/purify", files={"image": (None, url)}).status_code == 422
    assert server.client.post("/purify", files={"photo": flat(0)}).status_code == 422
    for second in (("b.png", flat(9)), (None, "text")):
        twice = [("image", ("a.png", flat(0))), ("image", second)]
        assert [server.client.post("/purify", files=each).status_code for each in (twice, twice[::-1])] == [422] * 2
    assert server.client.post("/purify", json={"image": url}).status_code == 415
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        assert server.client.post("/purify", content=b"junk", headers={"Content-Type": kind}).status_code == 400
    assert not server.purifier.shapes


def test_the_key_guards_the_models_and_nothing_else(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for headers in ({}, {"X-API-Key": KEY[:-1]}, {"X-API-Key": b"\xe9"}):
            for route in ("/purify", "/classify"):
                assert stranger.post(route, files={"image": flat(0)}, headers=headers).status_code == 401
        for route, status in {"/health": 200, "/docs": 200, "/metrics": 401, "/": 404, "/info": 404}.items():
            assert stranger.get(route).status_code == status
    assert server.post("/predict", flat(0)).status_code == 404


def test_openapi_states_the_routes_the_limits_and_the_key(server):
    schema = server.client.get("/openapi.json").json()
    assert set(schema["paths"]) == {"/purify", "/classify", "/health", "/metrics"}
    for route, pixels in [("/purify", "2,500 pixels"), ("/classify", "10,000 pixels")]:
        operation = schema["paths"][route]["post"]
        assert list(operation["requestBody"]["content"]) == ["multipart/form-data"]
        assert "50,000 bytes" in operation["responses"]["413"]["description"]
        assert pixels in operation["responses"]["413"]["description"]
        assert operation["security"]


def test_no_work_is_done_for_a_client_that_has_gone(server):
    with server.held() as enqueue:
        with server.begin(len(body := form(flat(0, 3, 3))), body):
            until(lambda: server.server.batcher.waiting)
        until(lambda: not server.server.batcher.waiting)
        enqueue("/purify", flat(0, 4, 4))
    assert server.purifier.shapes == [(1, 3, 4, 4)]


def test_a_stalled_upload_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(ServeConfig, "upload_seconds", 1)
    with running(Inverter(), None, replace(CONFIG, queue=1)) as server:
        with server.begin(100, b"--b") as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        assert server.post("/purify", flat(0)).status_code == 200
        assert server.post("/classify", flat(0)).status_code == 404


def test_noise_is_fresh_and_has_the_librarys_distribution():
    purifier, results = load_purifier("one-shot", gaussian(), sigma=0.2), []
    with running(purifier, None, api_key=None) as server:
        for _ in range(2):
            torch.manual_seed(0)
            results.append(pixels_of(server.post("/purify", flat(128, 50, 50))).ravel())
    assert abs(np.corrcoef(*results)[0, 1]) < 0.08
    assert results[0].std() == pytest.approx(127.5 * 0.2 * 0.25 / (0.25 + 0.04), rel=0.06)


@pytest.mark.parametrize("draws", [1, 2, 5])
def test_votes_agree_with_the_librarys(draws):
    class Jitter(nn.Module):
        def forward(self, images):
            return 4 * torch.rand_like(images) - 2  # which cannot be taken for probabilities

    images = torch.zeros(40, 1, 2, 2)
    torch.manual_seed(1)
    expected = Defended(Jitter(), nn.Flatten()).vote(images, draws)
    torch.manual_seed(1)
    winners = torch.stack([torch.rand_like(images).flatten(1).argmax(1) for _ in range(draws)])
    torch.manual_seed(1)
    verdicts = Pipeline(None, Defended(Jitter(), nn.Flatten()), print).run(
        [Query(image, classify=True) for image in images], draws
    )
    assert [verdict.index for verdict in verdicts] == expected.tolist()
    assert [verdict.votes for verdict in verdicts] == (winners == expected).sum(0).tolist()


def test_nan_from_the_classifier_is_a_failure_and_not_a_label():
    queries = [Query(torch.full((1, 1, 2), level), classify=True) for level in (0.5, 0.0)]
    classifier = nn.Sequential(nn.Flatten(), nn.Threshold(0.1, torch.nan))
    good, bad = Pipeline(None, Defended(nn.Identity(), classifier), print).run(queries, 1)
    assert (good.confidence, bad) == (0.5, None)


def test_metrics_count_each_answer_under_its_route_and_status(server):
    def counts():
        answers = [("/classify", "200"), ("/purify", "400"), ("/made-up", "404")]
        return np.array([server.metric("request_seconds_count", route=r, status=s) for r, s in answers])

    before, batches = counts(), server.metric("batch_size_count")
    for route, data in [("/classify", flat(0)), ("/classify", flat(9)), ("/purify", b""), ("/made-up", b"")]:
        server.post(route, data)
    assert (counts() - before).tolist() == [2, 1, 0]
    assert (server.metric("batch_size_count") - batches, server.metric("screened_images_total")) == (2, 0)


def test_a_large_upload_never_reaches_the_disk(monkeypatch):
    spooled = []
    monkeypatch.setattr("tempfile.SpooledTemporaryFile.rollover", spooled.append)
    with running(Inverter(), None, ServeConfig()) as server:
        assert server.post("/purify", flat(0) + bytes(3_000_000)).status_code == 200
    assert not spooled


class Stepped(nn.Module):
    """A denoiser that mixes the pixels of a tile. It takes a tile of a photo only when it is given a `permit`."""

    def __init__(self):
        super().__init__()
        self.permits, self.tiles = threading.Semaphore(0), 0

    def forward(self, x, sigma):
        if x.mean() > 0:  # the photo is light, and the small pictures are dark
            self.tiles += 1
            assert self.permits.acquire(timeout=60)
        return x.flip(2, 3) / 2


PHOTO = speckled(400, 400, 3) // 2 + 128


@pytest.fixture
def tiled(monkeypatch):
    """A server with a fixed key, and a photo that it has begun. The photo has 16 tiles."""
    monkeypatch.setattr("secrets.randbits", lambda _bits: 5)
    monkeypatch.setattr("unperturb.deploy.pipeline._PHOTOS_TURN", 0)
    purifier = load_purifier("one-shot", Tiled(denoiser := Stepped(), 128), sigma=0.1)
    with running(purifier, None, ServeConfig()) as server, ThreadPoolExecutor(3) as pool:
        try:
            yield server, denoiser, pool
        finally:
            denoiser.permits.release(100)


def test_small_requests_pass_a_photo_which_gets_the_librarys_pixels(tiled):
    def expected(pixels):
        image = server.purifier(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255, Key(5))
        return (255 * image[0]).round().permute(1, 2, 0)

    (server, denoiser, pool), dark = tiled, speckled(9, 9, 3) // 8
    photo = pool.submit(server.post, "/purify", encoded(PHOTO))
    for tiles in (1, 2, 3):
        until(lambda: denoiser.tiles == tiles)  # noqa: B023
        small = pool.submit(server.post, "/purify", encoded(dark))
        until(lambda: server.server.batcher.waiting)
        denoiser.permits.release()
        assert np.array_equal(pixels_of(small.result()), expected(dark))
    assert not photo.done()
    denoiser.permits.release(100)
    assert np.array_equal(pixels_of(photo.result()), expected(PHOTO))
    assert not denoiser._forward_pre_hooks


def test_a_photo_is_not_starved_by_small_requests(tiled, monkeypatch):
    server, denoiser, pool = tiled
    monkeypatch.setattr("unperturb.deploy.pipeline._PHOTOS_TURN", 1e9)
    pool.submit(server.post, "/purify", encoded(PHOTO))
    until(lambda: denoiser.tiles)
    smalls = [pool.submit(server.post, "/purify", flat(0, side, side)) for side in (4, 5)]
    until(lambda: server.server.batcher.waiting == 2)
    denoiser.permits.release(15)
    until(lambda: denoiser.tiles == 16)
    assert server.server.batcher.waiting == 1
    denoiser.permits.release()
    assert [each.result().status_code for each in smalls] == [200, 200]


def test_a_photo_is_given_up_when_its_client_goes(tiled):
    server, denoiser, _ = tiled
    with server.begin(len(body := form(encoded(PHOTO))), body):
        until(lambda: denoiser.tiles)
    until(lambda: server.metric("request_seconds_count", route="/purify", status="499"))
    server.client.get("/health")  # the cancellation reaches the batcher one turn of the event loop later
    denoiser.permits.release(100)
    assert server.post("/purify", flat(0)).status_code == 200
    assert (denoiser.tiles, server.log) == (1, [])


@pytest.mark.skipif(not has_int8(), reason="needs AVX2")
def test_a_pause_leaves_int8_as_it_is_even_on_the_first_call_which_quantises(monkeypatch):
    def pause():
        if not inside:
            inside.append(True)
            passed.append(pipeline.run([Query(image[:, :70, :70] / 2, classify=False)], 1))
            inside.clear()

    monkeypatch.setattr("secrets.randbits", lambda _bits: 5)
    pipeline, inside, passed = Pipeline.load(ServeConfig(precision="int8", device="cpu"), print), [], []
    image = torch.rand(3, 80, 90)
    with pipeline.pausing(pause):
        (served,) = pipeline.run([Query(image, classify=False)], 1)
    assert 2 <= len(passed) < 12
    assert torch.equal(served, load_purifier(precision="int8", device="cpu")(image[None], Key(5))[0])


def test_a_gate_gives_the_librarys_flag_and_score_and_counts_them(tmp_path):
    """Two levels of grey turn 140 into 255, which gains confidence, and 127 into 0, which turns this model."""
    settings = tmp_path / "gate.toml"
    settings.write_text('method = "gated"\npurifier = "bit-depth"\nbits = 1\nmax_collapse = 3.0\n')
    pipeline = Pipeline.load(ServeConfig(method=str(settings), classifier="test_serve:Threshold"), print)
    levels = torch.tensor([140, 127, 10])
    expected = load_defence(settings, Threshold()).decide(levels.reshape(3, 1, 1, 1).expand(3, 3, 8, 8) / 255)
    with serving(pipeline) as server:
        answers = [server.post("/classify", flat(level)).json() for level in levels]
        assert (server.metric("screened_images_total"), server.metric("flagged_images_total")) == (3, 1)
        assert pixels_of(server.post("/purify", flat(140))).min() == 255
    assert [each["flagged"] for each in answers] == expected.flagged.tolist() == [False, True, False]
    assert [each["index"] for each in answers] == expected.outputs.argmax(1).tolist()
    assert all(
        0 <= each["score"] - score < 0.0101 for each, score in zip(answers, expected.score.tolist(), strict=True)
    )


@pytest.mark.parametrize(
    ("size", "classifier", "seen"),
    [
        ("6", "Threshold", (6, 6)),
        ("auto", "Threshold", (20, 30)),
        ("auto", "sized", (8, 8)),
        ("native", "sized", (20, 30)),
    ],
)
def test_a_gate_gets_pictures_as_the_screen_that_set_its_thresholds_did(tmp_path, size, classifier, seen):
    settings, given = tmp_path / "gate.toml", []
    settings.write_text(f'method = "gated"\npurifier = "bit-depth"\nmax_collapse = 3.0\n[tuning]\nsize = "{size}"')
    pipeline = Pipeline.load(ServeConfig(method=str(settings), classifier=f"test_serve:{classifier}"), print)
    pipeline.preprocessor.register_forward_pre_hook(lambda _, arguments: given.append(255 * arguments[0]))
    with serving(pipeline) as server:
        assert server.post("/classify", encoded(speckled(20, 30, 3))).status_code == 200
    assert given[0].shape[2:] == seen
    torch.testing.assert_close(given[0], given[0].round())


def sized():
    return Classifier(Threshold(), Preprocessing(size=(8, 8), resize=8, mean=(0, 0, 0), std=(1, 1, 1)), None)


class Threshold(nn.Module):
    def forward(self, images):
        excess = 20 * (images.mean((1, 2, 3)) - 0.25)
        return torch.stack([-excess, excess], 1)


GATE = "gated,purifier=bit-depth,bits=1,max_collapse=3.0,faint_noise=0"


def configured(**options):
    config = ServeConfig(**{"method": GATE, "classifier": "test_serve:Threshold"} | options)
    return serving(Pipeline.load(config, print), config)


@pytest.mark.parametrize("observe", [False, True])
def test_a_client_gets_only_the_label_and_the_log_gets_the_rest(tmp_path, observe):
    """The gate flags 127, which the bare model calls light."""
    (names := tmp_path / "names.txt").write_text("dark\nlight\n")
    log, hostile = tmp_path / "log.jsonl", "a\u2028\x9b{é}.png"
    with configured(observe=observe, log=log, classes=names) as server:
        replies = [server.client.post("/classify", files={"image": (hostile, flat(each))}) for each in (140, 127)]
        replies.append(server.post("/classify", b"junk"))
        assert (server.metric("flagged_images_total"), server.metric("changed_answers_total")) == (1, 1)
    assert [each.json() for each in replies[:2]] == [{"label": "light"}, {"label": "light" if observe else "dark"}]
    lines = [*map(json.loads, log.read_text("ascii").splitlines())]
    assert [each["request_id"] for each in lines] == [each.headers["X-Request-ID"] for each in replies]
    found = [[each[name] for name in ("status", "flagged", "bare_answer", "defended_answer")] for each in lines]
    assert found == [[200, False, "light", "light"], [200, True, "light", "dark"], [400, None, None, None]]
    assert (lines[1]["filename"], lines[1]["sha256"]) == (hostile, hashlib.sha256(flat(127)).hexdigest())
    assert lines[1]["score"] == pytest.approx(40 * 127 / 255 / 3, abs=0.01)


def test_the_bare_answer_in_the_log_is_free_of_the_gates_faint_noise(tmp_path):
    """One pixel just above the model's threshold, which that noise often takes below it."""
    method, log = "gated,purifier=bit-depth,max_collapse=99,faint_noise=32", tmp_path / "log.jsonl"
    with configured(method=method, log=log) as server:
        for _ in range(40):
            server.post("/classify", encoded(np.full((1, 1, 3), 64, np.uint8)))
    lines = [*map(json.loads, log.read_text().splitlines())]
    assert [{each[name] for each in lines} for name in ("bare_answer", "defended_answer")] == [{"1"}, {"0", "1"}]


def test_a_defence_that_is_only_observed_cannot_fail_a_request():
    pipeline = Pipeline(None, Defended(Inverter(), Threshold()), (log := []).append, compares=True, observes=True)
    with serving(pipeline) as server:
        assert server.post("/classify", flat(POISON)).json()["index"] == 1
    assert "private reason" in log[0]


def test_an_observed_defence_that_runs_out_of_memory_cannot_fail_a_request():
    def greedy(images):
        raise MemoryError

    pipeline = Pipeline(None, Defended(greedy, Threshold()), (log := []).append, compares=True, observes=True)
    outcomes = pipeline.run([Query(torch.full((3, 8, 8), level), True) for level in (0.0, 1.0)], 1)
    assert [(each.bare.index, each.defended) for each in outcomes] == [(0, None), (1, None)]
    assert ["out of memory" in each for each in log] == [True, True]


@pytest.mark.parametrize("size", ["auto", "6", "native"])
def test_observing_gives_the_bare_models_answer_and_confidence(tmp_path, size):
    """These pictures are near the model's threshold, where any noise, rounding or other crop would show."""
    gate = 'method = "gated"\npurifier = "bit-depth"\nbits = 1\nmax_collapse = 0.1\nfaint_noise = 32\n'
    (settings := tmp_path / "gate.toml").write_text(f'{gate}[tuning]\nsize = "{size}"')
    options = {"classifier": "test_serve:sized", "observe": True, "reply": "full", "draws": 3}
    with configured(method=str(settings), **options) as server:
        for shape in ((8, 8, 3), (9, 30, 3), (5, 4, 3), (12, 10)):
            reply = server.post("/classify", encoded(pixels := speckled(*shape) // 2)).json()
            bare = sized()(torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1)[None] / 255)[0].softmax(0)
            assert (reply["index"], reply["confidence"]) == (bare.argmax(), round(bare.max().item(), 2))
            assert not reply.keys() & {"score", "flagged"}


def test_a_request_that_meets_a_bug_has_an_id_and_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr("unperturb.deploy.server.read_shape", lambda _: 1 / 0)
    with configured(log=(log := tmp_path / "log")) as server:
        reply = server.post("/classify", flat(0))
    line = json.loads(log.read_text())
    assert (reply.status_code, line["status"], line["request_id"]) == (500, 500, reply.headers["X-Request-ID"])


def test_a_log_that_cannot_be_written_stops_no_request(tmp_path, capsys):
    with configured(log=(log := tmp_path / "log")) as server:
        log.unlink()
        log.mkdir()
        assert [server.post("/classify", flat(0)).status_code for _ in range(2)] == [200, 200]
        log.rmdir()
        server.post("/classify", flat(0))
    ServeConfig(log=log).check()  # a restart takes up the new file
    assert capsys.readouterr().out.count("are being lost") == 1


def only_colour():
    return nn.Sequential(nn.Conv2d(3, 3, 1), Threshold())


def only_grey():
    return nn.Sequential(nn.Conv2d(1, 3, 1), Threshold())


def probabilities():
    return nn.Sequential(Threshold(), nn.Softmax(1))


@pytest.mark.parametrize("model", ["only_colour", "only_grey"])
def test_grey_colour_and_ink_on_a_clear_background_are_one_picture(model):
    grey = speckled(8, 8) // 2
    kinds = (grey, np.dstack([grey] * 3), np.dstack([0 * grey, ~grey]))
    with configured(method="bit-depth,bits=8", classifier=f"test_serve:{model}", reply="full") as server:
        first, *others = (server.post("/classify", encoded(each)).json() for each in kinds)
    assert ("label" in first, others) == (True, [first, first])


def test_the_confidence_is_the_models_own_probability():
    with configured(method="bit-depth,bits=8", classifier="test_serve:probabilities", reply="full") as server:
        assert server.post("/classify", flat(255)).json()["confidence"] == 1


def test_a_phones_photo_is_ordinary_input():
    Image.new("L", (8064, 6048), 200).save(photo := io.BytesIO(), "JPEG")
    with configured(classifier="test_serve:sized") as server:
        assert server.post("/classify", photo.getvalue()).json() == {"label": "1"}


def test_the_docs_page_stands_alone(server):
    page = server.client.get("/docs").text
    assert ("POST /classify" in page, "<script" in page, "//" in page) == (True, False, False)


def test_an_upload_whose_client_has_gone_is_not_decoded(server, monkeypatch):
    decoded, free = [], threading.Event()
    monkeypatch.setattr(
        "unperturb.deploy.server.read_shape", lambda data: decoded.append(data) or free.wait(60) / 0
    )
    gone = server.metric("request_seconds_count", route="/purify", status="499")
    for count in (1, 2):
        with server.begin(len(body := form(flat(count))), body):
            until(lambda: decoded and server.metric("requests_under_way"))
        until(lambda: server.metric("request_seconds_count", route="/purify", status="499") == gone + count)  # noqa: B023
    monkeypatch.undo()
    free.set()
    assert (server.post("/purify", flat(0)).status_code, decoded) == (200, [flat(1)])


def test_a_stalled_client_does_not_keep_the_server_from_stopping(monkeypatch):
    monkeypatch.setattr(ServeConfig, "stop_seconds", 1)
    monkeypatch.setattr(ServeConfig, "upload_seconds", 1000)
    with running(Inverter(), None) as server:
        connection = server.begin(100, b"--b")
        until(lambda: server.metric("requests_under_way"))
    with connection:
        assert connection.recv(12) == b"HTTP/1.1 503"
