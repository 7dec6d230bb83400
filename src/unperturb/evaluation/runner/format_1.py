"""What a run folder of format 1 meant, so that it resumes to the report that it would have given."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from unperturb.attacks.presets import PRESETS, Preset
from unperturb.defences.base import Defence
from unperturb.evaluation.runner.folder import same_answer
from unperturb.evaluation.runner.identity import Probe
from unperturb.keys import FIRST_GENERATOR, Key
from unperturb.purify.purifier import Purifier
from unperturb.purify.rounds import Round

_ANSWER_NUMBERS = 16
_KEY = Key(0, generator=FIRST_GENERATOR)
_QUICK = Preset(
    count=16,
    draws=2,
    attacks={"pgd-transfer": {"steps": 20}, "pgd-surrogate": {"steps": 20, "eot": 1, "surrogate_steps": 1}},
)


def preset(today: Preset) -> Preset:
    return _QUICK if today is PRESETS["quick"] else today


def fingerprint(module: nn.Module) -> str:
    """Of its class's name and its weights."""
    digest = hashlib.sha256(type(module).__qualname__.encode())
    for weight in module.state_dict().values():
        if isinstance(weight, Tensor) and not weight.is_quantized:
            digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


@torch.no_grad()
def probe(defence: Defence, image: Tensor) -> Probe:
    """Its first outputs on one image, and no gradient."""
    first, second = (defence(image, _KEY)[0, :_ANSWER_NUMBERS].tolist() for _ in range(2))
    return Probe(first if same_answer(first, second) else None, None)


@torch.no_grad()
def denoisers_answers(modules: Mapping[str, nn.Module | None], image: Tensor) -> dict[str, list[float]]:
    """A few pixels after one step, which an experiment's store kept since fingerprints left out configs."""
    answers = {}
    for name, module in modules.items():
        if (denoiser := getattr(module, "denoiser", None)) is not None:
            purified = Purifier(denoiser, [Round([0.3, 0])])(image, _KEY).flatten()
            answers[name] = purified[:: len(purified) // _ANSWER_NUMBERS + 1].tolist()
    return answers
