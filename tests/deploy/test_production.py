"""The tutorial's way into production, with its own commands, around a user's ONNX file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import onnxruntime
import pytest
import torch
from gate_toys import Fragile, attacked, honest
from manual import blocks, commands
from PIL import Image

from unperturb import screen
from unperturb.cli.app import run

PAGE = Path(__file__).parents[2] / "docs" / "tutorial-engineer.md"
pytestmark = pytest.mark.usefixtures("scratch_folder")


def steps(name):
    found = [words for words in commands(PAGE) if words[0] == name and "screened/settings.toml" in words]
    for words in found:
        words[words.index("--classifier") + 1] = "model.onnx"
    return [[*words, "--classes", "names.txt", "--trust-code"] for words in found]


def served(words):
    """The labels of the two uploads, the ids of those requests, and the metrics."""
    environment = {name: value for name, value in os.environ.items() if name != "UNPERTURB_API_KEY"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-m", "unperturb", *words, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().strip(), trust_env=False, timeout=60) as client:
                replies = [client.post("/classify", files={"image": Path(f"{n}.png").read_bytes()}) for n in (0, 1)]
                metrics = client.get("/metrics").text
        finally:
            process.kill()
    return [each.json()["label"] for each in replies], [each.headers["X-Request-ID"] for each in replies], metrics


@pytest.mark.usefixtures("quick_tracing")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_observing_then_defending_then_exporting():
    dark, label = honest(1, seed=2, noise=0.3 / 255)
    uploads = torch.cat([dark, attacked(dark, label)])
    for number, image in enumerate(uploads):
        Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(f"{number}.png")
    Path("names.txt").write_text("dark\nbright\n")
    torch.onnx.export(Fragile(), (dark,), "model.onnx", dynamo=False)
    options = {"method": "one-shot,sigma=0.001", "denoiser": "gate_toys:denoiser", "false_alarms": 0.05}
    screen(uploads, "model.onnx", clean=honest(40)[0], out="screened", **options)

    (observed, first_ids, metrics), (defended, second_ids, _) = map(served, steps("serve"))
    assert (observed, defended) == (["dark", "bright"], ["dark", "dark"])
    lines = [*map(json.loads, Path("requests.jsonl").read_text().splitlines())]
    assert [each["request_id"] for each in lines] == first_ids + second_ids
    found = [(each["flagged"], each["bare_answer"], each["defended_answer"]) for each in lines]
    assert found == [(False, "dark", "dark"), (True, "bright", "dark")] * 2
    for name, count in (("unperturb_flagged_images_total", 1), ("unperturb_screened_images_total", 2)):
        assert (f"{name} {count}.0" in metrics, name in blocks(PAGE, "yaml")[0]) == (True, True)

    assert run(*steps("export")) == 0
    session = onnxruntime.InferenceSession("defended.onnx")
    logits, _, flagged = session.run(None, {"images": uploads.numpy()})
    names = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    assert ([names[index] for index in logits.argmax(1)], flagged.tolist()) == (defended, [False, True])


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which Debian's prometheus has")
def test_the_alert_fires_on_a_high_share_of_enough_pictures():
    def case(screened, flagged, firing):
        counts = {"screened": screened, "flagged": flagged}
        series = [{"series": f"unperturb_{name}_images_total", "values": f"0+{n}x60"} for name, n in counts.items()]
        samples = [{"labels": "{}", "value": 1}] * firing
        check = {"expr": 'count(ALERTS{alertstate="firing"})', "eval_time": "1h", "exp_samples": samples}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    Path("alerts.yml").write_text(blocks(PAGE, "yaml")[0])
    tests = [case(100, 20, True), case(100, 3, False), case(1, 1, False), case(0, 0, False)]
    Path("cases.yml").write_text(json.dumps({"rule_files": ["alerts.yml"], "tests": tests}))
    subprocess.run(["promtool", "check", "rules", "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", "cases.yml"], check=True)
