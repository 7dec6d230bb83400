"""Clean against attacked accuracy of the bundled CIFAR-10 denoisers, as sigma grows. It resumes.

python benchmarks/sigma_curve.py --data cifar10/ --classifier resnet56.safetensors --out curve/
"""

from pathlib import Path
from typing import Any

import cyclopts
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from unperturb import evaluate, load_purifier
from unperturb.evaluation.reports.figures import tidy
from unperturb.evaluation.reports.tables import percent

SIGMAS = {"default@1": (0.12, 0.17, 0.22, 0.3, 0.4), "robust@1": (0.2, 0.3, 0.45)}
Result = dict[str, Any]


def draw(axes: Axes, denoiser: str, clean: list[Result], attacked: list[Result]) -> None:
    x, y = ([each["accuracy"] for each in side] for side in (clean, attacked))
    bars = [[abs(each["interval"][end] - each["accuracy"]) for each in attacked] for end in (0, 1)]
    axes.errorbar(x, y, bars, marker="o", markersize=4, elinewidth=0.6, label=denoiser)
    for sigma, point in zip(SIGMAS[denoiser], zip(x, y, strict=True), strict=True):
        axes.annotate(f"{sigma:g}", point, xytext=(1, 6), textcoords="offset points", fontsize=8, rotation=90)


def main(*, data: Path, classifier: str, out: Path, count: int = 1000, exact_count: int = 64) -> None:
    purifiers = {
        f"{denoiser} {sigma}": load_purifier(denoiser=denoiser, sigma=sigma)
        for denoiser, sigmas in SIGMAS.items()
        for sigma in sigmas
    }
    wide = evaluate(data, classifier, purifiers, ["pgd-transfer"], count=count, draws=1, out=out / "transferred")
    exact = evaluate(
        data, classifier, purifiers, ["pgd-eot,steps=20,eot=2"], count=exact_count, draws=4, out=out / "exact"
    )
    clean, transferred, followed = (
        {result["method"]: result for result in report["results"] if result["attack"] == attack}
        for report, attack in ((wide, "none"), (wide, "pgd-transfer"), (exact, "pgd-eot"))
    )
    print("| Denoiser and sigma | Clean | Transferred | Exact |\n|---|---|---|---|")
    for name in clean:
        print(f"| {name} | {percent(clean[name])} | {percent(transferred[name])} | {percent(followed[name])} |")

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    titles = (f"Transferred PGD-40, {count:,} images", f"Exact PGD-20 with EOT 2, {exact_count:,} images")
    for axes, title, attacked in zip(figure.subplots(1, 2), titles, (transferred, followed), strict=True):
        for denoiser, sigmas in SIGMAS.items():
            names = [f"{denoiser} {sigma}" for sigma in sigmas]
            draw(axes, denoiser, [clean[name] for name in names], [attacked[name] for name in names])
        axes.set(title=title, xlabel="clean accuracy", ylabel="accuracy under attack")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        tidy(axes)
    axes.legend(title="Each point is a sigma", frameon=False)
    figure.savefig(out / "sigma-curve.png", dpi=110)


if __name__ == "__main__":
    cyclopts.run(main)
