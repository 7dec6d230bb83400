"""`unperturb evaluate`, `attack`, `tune` and `certify`."""

from collections.abc import Mapping
from typing import Any

from unperturb._util.words import plural
from unperturb.cli.running import carry_out, print_warnings, print_written
from unperturb.cli.terminal import note, paragraphs, result, table
from unperturb.defences.registry import BARE
from unperturb.evaluation.options import AttackConfig, CertifyConfig, EvaluateConfig, TuneConfig


def evaluate(*, config: EvaluateConfig) -> None:
    """Measure how vulnerable a model is and what defences recover, and write a report.

    Labels are optional. On a CPU, start with --preset quick: the standard suite attacks 256 images, which is a job
    for a GPU. The cost is stated before the work starts.
    """
    config.check()
    from unperturb.evaluation.evaluate import Evaluation

    if report := carry_out(Evaluation(config), config.command_line(), hint="--preset quick"):
        _print_report(report)
        print_written(config, Evaluation.outputs)


def attack(*, config: AttackConfig) -> None:
    """Write adversarial images, as PNGs and as exact floats, that `evaluate --adversarial` can score again.

    One attack runs. By default it is pgd-transfer on the bare model, and pgd-eot on a defence.
    """
    config.check()
    if config.method == BARE and (config.denoiser or config.settings()):
        note("Warning: the defence's options are unused, since without --method the bare model is attacked.")
    from unperturb.evaluation.attack import AttackExport

    if report := carry_out(AttackExport(config), config.command_line(), hint="fewer --steps"):
        _print_report(report)
        print_written(config, AttackExport.outputs)


def tune(*, config: TuneConfig) -> int:
    """Search a method's settings, plot clean against attacked accuracy, and write the best as settings.toml.

    By default it takes 64 images, under pgd-transfer and a short pgd-eot. The file records those images, and
    `evaluate` and `certify` leave them out. If the attacks break every candidate, no file is written, and
    the exit status is 1.
    """
    config.check()
    from unperturb.evaluation.tune import SETTINGS_NAME, Tuning

    if report := carry_out(Tuning(config), config.command_line(), hint="--preset quick"):
        _print_report(report)
        print_written(config, [name for name in Tuning.outputs if name != SETTINGS_NAME or report["chosen"]])
    return int(report is not None and report["chosen"] is None)


def certify(*, config: CertifyConfig) -> None:
    """Prove, by randomised smoothing, that no attack within an l2 radius changes an image's class.

    By default it runs the method one-shot on 100 images. Methods that see the image other than through white
    noise are refused, such as mani-pure, freqpure and the default's auto, which has a remover. --sigma 0.5 is
    a noise of 0.25 on pixels in [0, 1].
    """
    config.check()
    from unperturb.evaluation.certify import Certification
    from unperturb.evaluation.reports.tables import measure, percent

    if report := carry_out(Certification(config), config.command_line(), hint="fewer --draws"):
        images = plural(report["data"]["count"], "image")
        result(f"Certified {measure(report)} in % on {images}, with 95% intervals")
        rows = [(f"{row['radius']:g}", percent(row)) for row in report["results"]]
        table(("ℓ2 radius", measure(report)), rows, numbers=(0, 1))
        result(
            f"It abstained on {report['abstained']:.0%}. At a pixel noise of {report['pixel_sigma']:.3g}, "
            f"{config.draws:,} draws can certify up to {report['largest_radius']:.3g}."
        )
        result("A certificate is for the majority over the noise, not for a single draw.")
        print_written(config, Certification.outputs)


def _print_report(report: Mapping[str, Any]) -> None:
    """The verdict comes last, where a terminal leaves it in view."""
    from unperturb.evaluation.reports.tables import (
        UPPER_BOUND,
        budget_rows,
        footnotes,
        measure,
        percent,
        threat_text,
    )

    print_warnings(report["warnings"], result)
    images = plural(report["data"]["count"], "image")
    result(f"{measure(report).capitalize()} in % on {images} at {threat_text(report)}, with 95% intervals")
    tries = max(row["worst_of"]["tries"] for row in report["results"])
    flagged = ["flagged"] * any("flagged" in row for row in report["results"])
    rows = [
        (
            row["method"],
            row["attack"],
            row["view"] or "",
            percent(row),
            *(f"{100 * row[name]['accuracy']:.1f}" for name in ("majority_vote", "worst_of")),
            *(f"{100 * row[name]['share']:.1f}" if name in row else "" for name in flagged),
            "(!)" if row["warnings"] else "",
        )
        for row in report["results"]
    ]
    headings = ("method", "attack", "sees", "one draw", "vote", f"worst of {tries}", *flagged, "")
    table(headings, rows, numbers=range(3, len(headings) - 1))
    for line in footnotes(report):
        result(line)
    if report["budgets"]:
        result(f"{measure(report).capitalize()} in % in the worst case, by budget")
        table(("eps", *report["methods"]), budget_rows(report), numbers=range(len(report["methods"]) + 1))
    if any(row["warnings"] for row in report["results"]):
        result("(!) marks a row that a warning concerns.")
    result(UPPER_BOUND)
    paragraphs(report["verdict"])
