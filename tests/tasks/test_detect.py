"""Each layout of boxes finds what its own library's post-processing does, or is refused with the cause."""

import csv

import pytest
import torch
from torch.nn import functional
from torchvision.ops import batched_nms, box_convert

from unperturb import UnperturbError, evaluate

CELLS = torch.tensor([[8.0 * x + 1, 8 * y + 1, 8 * x + 7, 8 * y + 7] for y in range(3) for x in range(3)])
# Each bright cell is an object. Darkening hides the faint one in the first and third images.
LEVELS = torch.full((4, 9), 0.2)
LEVELS[:, [1, 5]] = torch.tensor([[0.56, 0.9], [0.8, 0.9], [0.9, 0.56], [0.7, 0.7]])
SCENES = functional.interpolate(LEVELS.view(4, 1, 3, 3), 24).repeat(1, 3, 1, 1)
DARKEN = {"attacks": {"darken": lambda model, images, labels, eps: images - eps}, "eps": 0.1, "draws": 1}


def candidates(images, classes=3, copies=4):
    """Corners, confidence and class: each cell several times, shifted and less sure, and then empty boxes."""
    level = functional.avg_pool2d(images.mean(1), 8).flatten(1).repeat(1, copies)
    rank = torch.arange(copies).repeat_interleave(9) / copies
    confidence = functional.pad((40 * (level - 0.5) - rank).sigmoid(), (0, 27 * copies), value=1e-4)
    corners = (CELLS.repeat(copies, 1) + rank[:, None] / 4).repeat(4, 1).expand(len(images), -1, -1)
    return corners, confidence[..., None], (torch.arange(36 * copies) % 9 % classes).expand(len(images), -1)


def suppressed(images, **options):
    for corners, confidence, classes in zip(*candidates(images, **options), strict=True):
        kept = batched_nms(corners, confidence[:, 0], classes, 0.5)
        yield corners[kept], confidence[kept], classes[kept, None].float()


def listed(images, **options):
    return [{"boxes": b, "scores": s[:, 0], "labels": c[:, 0].long()} for b, s, c in suppressed(images, **options)]


def v8(images, classes=3, **options):
    corners, confidence, labels = candidates(images, classes, **options)
    return torch.cat([box_convert(corners, "xyxy", "cxcywh"), confidence * functional.one_hot(labels)], 2).mT


def v5(images, classes=3):
    corners, confidence, labels = candidates(images, classes)
    return torch.cat([box_convert(corners, "xyxy", "cxcywh"), confidence, 0.99 * functional.one_hot(labels)], 2)


def v6(images, classes=3):
    rows = v8(images, classes).mT
    return torch.cat([rows[..., :4], torch.ones_like(rows[..., :1]), rows[..., 4:]], 2)


def end_to_end(images, **options):
    return torch.stack([torch.cat(each, 1) for each in suppressed(images, **options)])


def ours(images, **options):
    rows = end_to_end(images, **options)
    return torch.cat([rows[..., :4], rows[..., 5:], rows[..., 4:5].logit(1e-6)], 2)


def as_shares(rows, form="xyxy"):
    return torch.cat([box_convert(rows[..., :4], "xyxy", form) / 24, rows[..., 4:]], 2)


LAYOUTS = {
    "v8": v8,
    "v8 by row": lambda x, **own: v8(x, **own).mT,
    "v8 from ultralytics": lambda x, **own: (v8(x, **own), {"boxes": x, "scores": x, "feats": [x]}),
    "v8 in half precision": lambda x, **own: v8(x, **own).half(),
    "v5": lambda x, **own: (v5(x, **own), [x[:, None]]),
    "v5 from ONNX": lambda x, **own: {"output": v5(x, **own), "345": x[:, None]},
    "v5 in half precision": lambda x, **own: v5(x, **own).half(),
    "v6": v6,
    "end to end": end_to_end,
    "RT-DETR from ultralytics": lambda x, **own: as_shares(end_to_end(x, **own), "cxcywh"),
    "ours": ours,
}


def predictions(model, out, images=SCENES, **options):
    report = evaluate(images, model, [], out=out, **DARKEN | options)
    with (out / "predictions.csv").open(encoding="utf-8") as file:
        return report["task"], [row["accuracy"] for row in report["results"]], list(csv.reader(file))


@pytest.fixture(scope="module", params=[1, 2, 3])
def expected(request, tmp_path_factory):
    found = predictions(lambda x: listed(x, classes=request.param), tmp_path_factory.mktemp("listed"))
    assert found[:2] == ("detect", [1, 0.5, 0.5])
    return request.param, found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_guessed_and_finds_what_the_list_does(layout, expected, tmp_path):
    assert predictions(lambda x: LAYOUTS[layout](x, classes=expected[0]), tmp_path) == expected[1]


@pytest.mark.parametrize("layout", ["v8 by row", "v5", "end to end", "ours"])
def test_an_empty_first_image_does_not_settle_the_layout_wrongly(layout, tmp_path):
    images = torch.cat([0 * SCENES[:1], SCENES])
    found = predictions(LAYOUTS[layout], tmp_path / "a", images, batch_size=1)
    assert found == predictions(listed, tmp_path / "b", images, batch_size=1)


def test_many_duplicates_do_not_crowd_out_a_fainter_object(tmp_path):
    assert predictions(lambda x: v8(x, copies=400), tmp_path / "a") == predictions(listed, tmp_path / "b")


def test_an_attack_lowers_all_of_a_boxs_duplicates_at_once():
    """Each duplicate depends on a pixel of its own, so three steps could not lower the 64 in turn."""

    def yolo(images):
        scores = functional.pad((20 * (images[:, 0].flatten(1) - 0.5)).sigmoid(), (0, 100))
        return torch.cat([torch.tensor([[20.0], [20], [8], [8]]).expand(len(images), 4, 164), scores[:, None]], 1)

    images = 0.56 + 0.02 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    report = evaluate(images, yolo, [], ["pgd-eot,steps=3"], eps=0.1, draws=1)
    assert [row["accuracy"] for row in report["results"]] == [1, 0, 0]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: torch.cat([v8(x), -v8(x)[:, :2]], 1), "masks, keypoints"),
        (lambda x: torch.cat([v8(x)[:, :4], v8(x)[:, 4:].logit(1e-6)], 1), "apply its sigmoid"),
        (lambda x: v5(x) - torch.tensor([0, 0, 7, 7, 0, 0, 0, 0]), "negative sizes"),
        (lambda x: v8(x).mT.clamp_min(0.4), "objectness or the first class"),
        (lambda x: end_to_end(x)[..., [0, 1, 2, 3, 5, 4]], "looks like a confidence"),
        (lambda x: end_to_end(x)[..., [2, 3, 0, 1, 4, 5]], "must be x1, y1"),
        (lambda x: (v8(x).mT[..., :4], v8(x).mT[..., 4:]), "a detector must return"),
        (lambda x: [each | {"scores": 9 * each["scores"]} for each in listed(x)], "from 0 to 1"),
        (lambda x: {"logits": torch.tensor([[[-5.0, -4]]]), "pred_boxes": CELLS[None, :1]}, "sigmoid.*no object"),
    ],
)
def test_an_unknown_or_ambiguous_layout_is_refused(model, cause):
    with pytest.raises(UnperturbError, match=cause):
        evaluate(SCENES, model, [], task="detect", **DARKEN)


def test_a_mask_is_not_taken_for_boxes():
    with pytest.raises(UnperturbError, match="name the task"):
        evaluate(SCENES, lambda x: x[:, 0], [], **DARKEN)


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr"])
@pytest.mark.parametrize("form", ["module", "function", "dict"])
def test_a_detr_finds_what_its_processor_does(family, form, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"])
    layers = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")}
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, num_queries=9, num_labels=3, d_model=32, **layers
    )
    detr = getattr(transformers, f"{family}ForObjectDetection")(config).eval().requires_grad_(False)
    # Two queries find something, one of them in two classes. The others are empty in either family's way.
    logits = torch.tensor([[-5.0, -6, -7, 4]]).repeat(9, 1)
    logits[:2] = torch.tensor([[-5, -5, 6, 0], [7, 2, -5, 0]])
    detr.class_labels_classifier.register_forward_hook(lambda _, __, out: 0 * out + logits[:, : out.shape[-1]])
    processor = getattr(transformers, f"{family}ImageProcessor")()

    def as_dict(x):
        return {name: detr(x)[name] for name in ("logits", "pred_boxes")}

    model = {"module": detr, "function": lambda x: detr(x), "dict": as_dict}[form]
    expected = predictions(lambda x: processor.post_process_object_detection(detr(x), 0.5), tmp_path / "a")
    assert expected[2][1][3] == ("0+2" if family == "Detr" else "0+1+2")
    assert predictions(model, tmp_path / "b") == expected
