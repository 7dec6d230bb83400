"""Our PGD against the attacks of Foolbox and torchattacks, on CIFAR-10.

python benchmarks/against_peers.py speed|bare|defended --data CIFAR10 --classifier RESNET56

`speed` needs torchattacks, which is no dependency of ours, since it pins an old version of requests:

    pip install --no-deps --target peers torchattacks==3.5.1
    export PYTHONPATH=peers
"""

import statistics
import time
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import cyclopts
import foolbox
import torch
from plain import HUB_DENOISER, PlainClassifier, PlainPurifier, seconds
from torch import Tensor, nn

from unperturb import Defended, Key, attack, load_classifier, load_purifier
from unperturb._util.tensors import dtype_name
from unperturb.attacks.ascent import PGD
from unperturb.attacks.target import EarlyStopping, Metrics, Target
from unperturb.attacks.threat import Threat
from unperturb.data.loading import open_data
from unperturb.evaluation.reports.tables import percent
from unperturb.evaluation.sample import draw_sample
from unperturb.evaluation.statistics import interval, paired_interval
from unperturb.runtime.devices import choose_device, device_name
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


# Speed. Each contender is `(images, labels, eps, steps) -> attacked images`, with one draw of noise a step.

Contender = Callable[[Tensor, Tensor, float, int], Tensor]
BATCH = 16
PEERS_STEPS = 10  # torchattacks' default. Foolbox's is 40, which would flatter us
LADDER = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20)


class Peer(NamedTuple):
    """A library's attack, and its step as a share of the budget. APGD chooses its own."""

    library: str
    attack: str
    size: float = 0

    def __str__(self) -> str:
        return f"{self.library}, {self.attack}" + (f" by {self.size} eps" if self.size else "")

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int) -> Tensor:
        torch.manual_seed(0)
        if self.library == "Foolbox":
            own: Any = getattr(foolbox.attacks, self.attack)(steps=steps, rel_stepsize=self.size)
            run = partial(own.run, foolbox.PyTorchModel(model, bounds=(0, 1), device=DEVICE), epsilon=eps)
        else:
            import torchattacks

            size = {"alpha": self.size * eps} if self.size else {}
            run = getattr(torchattacks, self.attack)(model, eps=eps, steps=steps, **size)
        return torch.cat([run(*part) for part in zip(images.split(BATCH), labels.split(BATCH), strict=True)])


TRIED = {
    library: [Peer(library, attack, size) for attack in attacks for size in (0.25, 0.5, 1)]
    for library, attacks in {
        "Foolbox": ("LinfPGD", "MIFGSM", "LinfAdamPGD"),
        "torchattacks": ("PGD", "MIFGSM"),
    }.items()
}
TRIED["torchattacks"].append(Peer("torchattacks", "APGD"))
PLAIN = Peer("Foolbox", "LinfPGD", 0.5), Peer("torchattacks", "PGD", 0.5)
BEST = Peer("Foolbox", "MIFGSM", 1), Peer("torchattacks", "MIFGSM", 1)


def ours(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int, *, stops: bool = True) -> Tensor:
    """As `evaluate` runs it, which leaves an image once a model without noise is wrong on it."""
    random = isinstance(model, Defended)
    stopping = EarlyStopping(images, 1) if stops and not random else None
    target = Target(model if random else lambda x, _: model(x), labels, random, BATCH, stopping=stopping)
    x = PGD(steps, eot=1)(target, images, Threat("linf", eps), Key(0))
    return stopping.in_place_of(x) if stopping else x


def timed(function: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """With one thread it counts CPU time, which other work on the machine disturbs less."""
    results, start = [], time.process_time()
    wall = seconds(lambda: results.append(function()))
    return results[
        0
    ], time.process_time() - start if DEVICE.type == "cpu" and torch.get_num_threads() == 1 else wall


def in_each_precision(denoiser: str, model: nn.Module) -> dict[str, nn.Module]:
    """Behind five denoising steps: in float32 and, if this hardware has a faster one, in that."""
    precisions = {"float32": "float32"}
    if (usual := choose_dtype("auto", DEVICE)) != torch.float32:
        precisions[dtype_name(usual)] = "auto"
    return {
        name: Defended(load_purifier("ddpm", denoiser, steps=5, precision=precision), model)
        for name, precision in precisions.items()
    }


def compare_steps(
    title: str, own: dict[str, nn.Module], plain: nn.Module, data: tuple[Tensor, Tensor], steps: int, repeats: int
) -> None:
    """No image is left early. They take turns, so that a busy moment slows all, and the first turn warms up."""
    contenders = [*(partial(peer, plain) for peer in PLAIN), *(partial(ours, m, stops=False) for m in own.values())]
    turns = [
        [timed(partial(each, *data, 8 / 255, steps))[1] / steps for each in contenders] for _ in range(repeats + 1)
    ][1:]
    for column, precision in enumerate(own, len(PLAIN)):
        ratios = ([turn[peer] / turn[column] for turn in turns] for peer in range(len(PLAIN)))
        cells = (f"{statistics.median(each):.2f}× ({min(each):.2f} to {max(each):.2f})" for each in ratios)
        step = statistics.median(turn[column] for turn in turns)
        print(f"| {title} | {len(data[0])} | {precision} | {step:.3f} | {' | '.join(cells)} |", flush=True)


def compare_attacks(
    title: str,
    model: nn.Module,
    own: dict[str, nn.Module],
    plain: nn.Module,
    data: tuple[Tensor, Tensor],
    eps: float,
    libraries: list[list[Peer]],
) -> None:
    """Each library's strongest peer sets the accuracy to reach. All are judged on `model`, with the same draws."""
    random = isinstance(model, Defended)
    judge = Target(model if random else lambda x, _: model(x), data[1], random, BATCH)

    @cache
    def outcome(contender: Contender, steps: int) -> tuple[Metrics, float]:
        x, taken = timed(partial(contender, *data, eps, steps))
        return judge.read(x, Key(1), "log-odds", 4), taken

    def accuracy(contender: Contender, steps: int) -> str:
        right = outcome(contender, steps)[0].right.cpu().numpy()
        return percent({"accuracy": right.mean(), "interval": interval(right)})

    def fewest(contender: Contender, goal: Tensor, most: int) -> int | None:
        ladder = LADDER[: LADDER.index(most) + 1]
        index = bisect_left(ladder, True, key=lambda steps: bool(outcome(contender, steps)[0].right.mean() <= goal))
        return ladder[index] if index < len(ladder) else None

    def strength(contender: Contender) -> tuple[float, float]:
        reading = outcome(contender, PEERS_STEPS)[0]
        return -reading.right.mean().item(), reading.loss.mean().item()

    mine = {name: partial(ours, each) for name, each in own.items()}
    for choices in libraries:
        rivals = {partial(peer, plain): peer for peer in choices}
        rival = max(rivals, key=strength)
        reading, usual = outcome(rival, PEERS_STEPS)
        goal = reading.right.mean()
        needed = fewest(rival, goal, PEERS_STEPS) or PEERS_STEPS
        for name, contender in mine.items():
            steps = fewest(contender, goal, LADDER[-1])
            taken = outcome(contender, steps or LADDER[-1])[1]
            ratios = f"{usual / taken:.2f}× | {outcome(rival, needed)[1] / taken:.2f}× ({needed})"
            print(
                f"| {title}, {255 * eps:g}/255 | {len(data[0])} | {rivals[rival]} | {accuracy(rival, PEERS_STEPS)} "
                f"| {name} | {accuracy(contender, steps or LADDER[-1])} | {steps or 'not reached'} "
                f"| {taken:.2f} | {ratios if steps else '|'} |",
                flush=True,
            )


@app.command
def speed(
    *,
    data: str,
    classifier: str,
    bare_count: int = 64,
    count: int = 24,
    denoiser: str = "diffusion",
    step_count: int = 2,
    repeats: int = 3,
    search: bool = False,
) -> None:
    """The time of one step, and the time to reach a peer's accuracy. The peers have frozen float32 weights.

    Args:
        data: CIFAR-10.
        classifier: A CIFAR ResNet's weights.
        bare_count: The images that are attacked on the bare classifier.
        count: Those that are attacked through the purifier.
        denoiser: That purifier's. The hub's takes too long for this many images, so it times only a step.
        step_count: The images in that step.
        repeats: The turns over which a step is timed.
        search: Tries each of the peers' settings on these images, and takes the strongest.
    """
    model = load_classifier(classifier)
    bare, plain = {"float32": model}, PlainClassifier(model).eval()
    print(f"{device_name(DEVICE)}\n")
    print("| Model | Images | Our precision | Our step, s | Against Foolbox | Against torchattacks |")
    print("|---|--:|---|--:|---|---|")
    compare_steps("Bare", bare, plain, sample(data, BATCH), PEERS_STEPS, repeats)
    hubs = nn.Sequential(PlainPurifier(5), plain).to(DEVICE).requires_grad_(False).eval()
    compare_steps("Purified", in_each_precision(HUB_DENOISER, model), hubs, sample(data, step_count), 1, repeats)

    print(
        f"\n| Model | Images | Peer | Its accuracy after {PEERS_STEPS} steps | Our gradient | Our accuracy "
        "| Our steps | Our time, s | Against the peer | Against its fewest steps |"
    )
    print("|---|--:|---|---|---|---|--:|--:|--:|--:|")
    choices = list(TRIED.values()) if search else [[peer] for peer in BEST]
    for eps in (8 / 255, 1 / 255):
        compare_attacks("Bare", model, {"exact, float32": model}, plain, sample(data, bare_count), eps, choices)
    defended = in_each_precision(denoiser, model)
    exact = defended["float32"]
    own = {f"exact, {precision}": each for precision, each in defended.items()}
    own["surrogate, float32"] = exact.surrogate(2, own=True)
    shared = nn.Sequential(exact.purifier, plain).eval()
    compare_attacks("Purified", exact, own, shared, sample(data, count), 8 / 255, choices)


if __name__ == "__main__":
    app()
