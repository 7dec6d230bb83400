"""Our PGD against Foolbox's at the same budget, on CIFAR-10.

python benchmarks/against_foolbox.py bare|defended|speed --data CIFAR10 --classifier RESNET56
"""

import statistics
from functools import partial

import cyclopts
import foolbox
import torch
from plain import HUB_DENOISER, PlainPurifier, seconds
from torch import Tensor, nn

from unperturb import Defended, Key, attack, load_classifier, load_purifier
from unperturb.attacks.ascent import PGD
from unperturb.attacks.target import Metrics, Target
from unperturb.attacks.threat import Threat
from unperturb.data.loading import open_data
from unperturb.evaluation.reports.tables import percent
from unperturb.evaluation.sample import draw_sample
from unperturb.evaluation.statistics import interval, paired_interval
from unperturb.runtime.devices import choose_device
from unperturb.runtime.precision import Frozen, choose_dtype

app = cyclopts.App()
DEVICE = choose_device(None)


def sample(data: str, count: int) -> tuple[Tensor, Tensor]:
    source = open_data(data)
    indices = draw_sample(source, count, seed=0)
    labels = torch.tensor([source.labels[index] for index in indices])
    return torch.stack(list(source.read(indices))).to(DEVICE), labels.to(DEVICE)


def theirs(
    model: nn.Module, images: Tensor, labels: Tensor, threat: Threat, steps: int, size: float, eot: int, batch: int
) -> Tensor:
    wrapped = foolbox.PyTorchModel(model.eval(), bounds=(0, 1), device=DEVICE)
    if eot > 1:
        wrapped = foolbox.models.ExpectationOverTransformationWrapper(wrapped, eot)
    kind = foolbox.attacks.LinfPGD if threat.norm == "linf" else foolbox.attacks.L2PGD
    pgd = kind(steps=steps, rel_stepsize=size)
    parts = zip(images.split(batch), labels.split(batch), strict=True)
    return torch.cat([pgd.run(wrapped, x, y, epsilon=threat.eps) for x, y in parts])


def show(readings: dict[str, Metrics]) -> None:
    print("| Attack | Accuracy | Against the first, in points | Mean log-odds of an error |\n|---|---|---|---|")
    first = next(iter(readings.values())).right.cpu().numpy()
    for name, reading in readings.items():
        right = reading.right.cpu().numpy()
        accuracy = percent({"accuracy": right.mean(), "interval": interval(right)})
        low, high = paired_interval(right, first)
        gap = f"{100 * (right - first).mean():+.1f} ({100 * low:+.0f} to {100 * high:+.0f})"
        print(f"| {name} | {accuracy} | {gap} | {reading.loss.mean():.2f} |")


@app.command
def bare(
    *, data: str, classifier: str, norm: str = "linf", eps: str = "0.5/255", count: int = 256, steps: int = 10
) -> None:
    """On the bare classifier, against each of several step sizes for Foolbox."""
    torch.manual_seed(0)
    model, (images, labels), threat = load_classifier(classifier), sample(data, count), Threat.parse(norm, eps)
    attacked = {"ours": attack("pgd-eot", model, images, labels, norm=norm, eps=eps, steps=steps, key=Key(0))}
    for size in (0.125, 0.25, 0.5):
        attacked[f"Foolbox, step {size} eps"] = theirs(model, images, labels, threat, steps, size, 1, 32)
    judge = Target(lambda x, _: model(x), labels, random=False, batch=32)
    print(f"{count} images, PGD-{steps} at {threat}")
    show({name: judge.read(x, Key(1), "log-odds", 1) for name, x in attacked.items()})


@app.command
def defended(*, data: str, classifier: str, count: int = 32, steps: int = 10, eot: int = 2) -> None:
    """Exact gradients through one denoising step, each attack's images judged on the same float32 draws."""
    torch.manual_seed(0)
    model, (images, labels) = load_classifier(classifier), sample(data, count)
    exact = Defended(load_purifier("ddpm", HUB_DENOISER, steps=1, precision="float32"), model)
    native = choose_dtype("auto", DEVICE) != torch.float32
    half = (
        load_purifier("ddpm", HUB_DENOISER, steps=1)
        if native
        else rounded(load_purifier("ddpm", HUB_DENOISER, steps=1))
    )
    ours = partial(attack, "pgd-eot", images=images, labels=labels, steps=steps, eot=eot, key=Key(0))
    plain = nn.Sequential(PlainPurifier(1), model).requires_grad_(False)
    attacked = {
        "ours, float32": ours(exact),
        f"ours, {'half precision' if native else 'rounded to bfloat16'}": ours(Defended(half, model)),
        "Foolbox, step 0.25 eps": theirs(plain, images, labels, Threat.parse("linf", None), steps, 0.25, eot, 8),
    }
    judge = Target(exact, labels, random=True, batch=16)
    print(f"{count} images, PGD-{steps} with EOT {eot} at ℓ∞ 8/255, 8 fresh draws")
    show({name: judge.read(x, Key(1), "log-odds", 8) for name, x in attacked.items()})


def rounded(purifier: nn.Module) -> nn.Module:
    """For a CPU on which bfloat16 is too slow: round the weights, and what enters and leaves each layer.

    A cast rounds the gradient that passes back through it too.
    """
    network = next(module for module in purifier.modules() if isinstance(module, Frozen))
    network.bfloat16().float()
    for layer in network.modules():
        if not list(layer.children()):
            layer.register_forward_hook(lambda _, __, output: output.bfloat16().float())
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.GroupNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    return purifier


@app.command
def speed(*, data: str, classifier: str, count: int = 2, eot: int = 4, repeats: int = 3) -> None:
    """One exact step. Foolbox also computes the weights' gradients, unless its user thinks of freezing them."""
    model, (images, labels), threat = load_classifier(classifier), sample(data, count), Threat.parse("linf", None)
    print(f"{DEVICE}, {choose_dtype('auto', DEVICE)}, {count} images, EOT {eot}")
    print("| Denoising steps | Our step, s | Speed-up over Foolbox | With its weights frozen |\n|---|---|---|---|")
    for steps in (1, 5):
        target = Target(
            Defended(load_purifier("ddpm", HUB_DENOISER, steps=steps), model), labels, random=True, batch=16
        )
        plains = [nn.Sequential(PlainPurifier(steps).requires_grad_(on), model) for on in (True, False)]
        contenders = [partial(PGD(1, eot), target, images, threat, Key(0))]
        contenders += [partial(theirs, plain, images, labels, threat, 1, 0.25, eot, count) for plain in plains]
        # They take turns, so that a busy moment on the machine slows all. The first turn warms up.
        turns = [[seconds(contender) for contender in contenders] for _ in range(repeats + 1)][1:]
        ratios = [statistics.median(turn[rival] / turn[0] for turn in turns) for rival in (1, 2)]
        ours = statistics.median(turn[0] for turn in turns)
        print(f"| {steps} | {ours:.2f} | {ratios[0]:.2f}× | {ratios[1]:.2f}× |", flush=True)


if __name__ == "__main__":
    app()
