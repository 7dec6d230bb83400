"""`unperturb evaluate`, `attack`, `tune`, `certify` and `reproduce`."""

import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from unperturb._util.files import expand_home
from unperturb._util.progress import watching
from unperturb._util.words import duration, plural
from unperturb.cli.startup import importing_torch
from unperturb.cli.terminal import note, note_hardware, paragraphs, result, table
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError
from unperturb.evaluation.options import (
    GROUPS,
    AttackConfig,
    AttackOptions,
    CertifyConfig,
    DataOptions,
    EvaluateConfig,
    ReproduceConfig,
    TuneConfig,
    experiment_names,
)
from unperturb.options import Flag

_CHECK_FAILED = 3
_MOST_ROWS = 16


def evaluate(*, config: EvaluateConfig) -> int:
    """Measure how vulnerable a model is and what defences recover, and write a report.

    Labels are optional. By default it tries five attackers, on as many images as take about 15 minutes. The cost is
    stated before the work starts. The exit status is 3 if --fail-under or --baseline finds a figure too low.
    """
    config.check()
    with importing_torch():
        from unperturb.evaluation.evaluate import Evaluation

    if not (report := carry_out(Evaluation(config), config.command_line(), hint="--preset quick")):
        return 0
    _print_report(report, config)
    print_written(config, Evaluation.outputs)
    for failure in report["failures"]:
        note(f"Failed --{failure['check']}: {failure['message']}")
    return _CHECK_FAILED if report["failures"] else 0


def attack(*, config: AttackConfig) -> None:
    """Write adversarial images, as PNGs and as exact floats, that `evaluate --adversarial` can score again.

    One attack runs. By default it is pgd-transfer on the bare model, and pgd-eot on a defence.
    """
    config.check()
    if config.method == BARE and (config.denoiser or config.settings()):
        note("Warning: the defence's options are unused, since without --method the bare model is attacked.")
    with importing_torch():
        from unperturb.evaluation.attack import AttackExport

    if report := carry_out(AttackExport(config), config.command_line(), hint="fewer --steps"):
        _print_report(report, config)
        print_written(config, AttackExport.outputs)


def tune(*, config: TuneConfig) -> int:
    """Search a method's settings, plot clean against attacked accuracy, and write the best as settings.toml.

    By default it takes 64 images, under pgd-transfer and a short pgd-eot. The file records those images, and
    `evaluate` and `certify` leave them out. If the attacks break every candidate, no file is written, and
    the exit status is 1.
    """
    config.check()
    with importing_torch():
        from unperturb.evaluation.tune import SETTINGS_NAME, Tuning

    if report := carry_out(Tuning(config), config.command_line(), hint="--preset quick"):
        _print_report(report, config)
        print_written(config, [name for name in Tuning.outputs if name != SETTINGS_NAME or report["chosen"]])
    return int(report is not None and report["chosen"] is None)


def certify(*, config: CertifyConfig) -> None:
    """Prove, by randomised smoothing, that no attack within an l2 radius changes an image's class.

    By default it runs the method one-shot on 100 images. Methods that see the image other than through white
    noise are refused, such as mani-pure, freqpure and the default's auto, which has a remover. --sigma 0.5 is
    a noise of 0.25 on pixels in [0, 1].
    """
    config.check()
    with importing_torch():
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


def _print_report(report: Mapping[str, Any], config: AttackOptions) -> None:
    """The verdict comes last, where a terminal leaves it in view. A preset's many rows are left to the files."""
    from unperturb.evaluation.reports.tables import attacker_table, budget_table, measure
    from unperturb.evaluation.reports.verdict import without_table

    print_warnings(report["warnings"], result)
    if config.attack or len(report["results"]) <= _MOST_ROWS:
        _print_rows(report)
    if report["budgets"]:
        result(f"{measure(report).capitalize()} in % in the worst case, by budget")
        table(("eps", *report["methods"]), budget_table(report).rows, numbers=range(len(report["methods"]) + 1))
    caption, headings, rows, _ = attacker_table(report)
    lines = [headings, *rows]
    turned = [*zip(*lines, strict=True)]
    if sys.stdout.isatty() and _width(lines) > shutil.get_terminal_size().columns >= _width(turned):
        lines = [*turned]
    result("")
    result(caption)
    table(lines[0], lines[1:], numbers=())
    paragraphs("\n".join(without_table(report)))


def _width(lines: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, column)) + 2 for column in zip(*lines, strict=True)) - 2


def _print_rows(report: Mapping[str, Any]) -> None:
    from unperturb.evaluation.reports.tables import footnotes, measure, percent

    result(f"{measure(report).capitalize()} in % under each attack")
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
    if any(row["warnings"] for row in report["results"]):
        result("(!) marks a row that a warning concerns.")


# What a long run prints: its cost first, then its progress, then what it wrote.


if TYPE_CHECKING:
    from unperturb.evaluation.job import Job

_LONG_RUN = 3600


def carry_out(job: "Job", command: str, *, hint: str) -> dict[str, Any] | None:
    """The report, or None after a dry run."""
    from unperturb.evaluation.cost import total

    print_warnings((finding._asdict() for finding in job.findings), note)
    note_hardware(job.setup.models.networks)
    if job.setup.config.scheduler:
        note("That is this process alone. The report says what the scheduler's workers ran on.")
    prices = job.price()
    cost = total(price.cost for price in prices.values())
    resuming = "Left to do" if (job.folder.path / "run.json").exists() else "Cost"
    note(
        f"{resuming}: up to {plural(cost.calls, 'network call')} on {plural(len(job.setup.sample.ids), 'image')}, "
        f"{cost.gradient_calls:,} with a gradient. About {duration(cost.seconds)} for one process here"
        f"{', and less if attacks win early' if cost.gradient_calls else ''}."
    )
    if job.unpriced:
        note(f"That leaves out the calls that {', '.join(job.unpriced)} will make.")
    if cost.seconds > _LONG_RUN:
        note(f"For a first answer sooner, pass {hint} or a lower --count. A stopped run resumes.")
    if job.setup.config.dry_run:
        return None
    with watching(log=note) as watcher:
        return job.run(command, watcher, prices)


def print_warnings(warnings: Iterable[Mapping[str, Any]], show: Callable[[str], None]) -> None:
    from unperturb.evaluation.reports.tables import subject

    for warning in warnings:
        code = "" if warning["code"] == "input" else f" [{warning['code']}]"  # by which the manual lists it
        show(f"Warning{f' ({subject(warning)})' if subject(warning) else ''}: {warning['message']}{code}")


def print_written(config: DataOptions, names: Sequence[str]) -> None:
    folder = expand_home(config.out or "")
    result(f"Wrote {', '.join(name for name in names if (folder / name).exists())} in {folder}")


# `unperturb reproduce`.


if TYPE_CHECKING:
    from unperturb.evaluation.experiments.files import Experiment


def reproduce(
    name: Annotated[str | None, Parameter(completer=lambda _context: [*GROUPS, *experiment_names()])] = None,
    /,
    *,
    listing: Annotated[Flag, Parameter(name="--list")] = False,
    config: ReproduceConfig | None = None,
) -> None:
    """Make a table or figure of Purify++ or MANI-Pure, with the paper's figures beside ours.

    By default it follows the paper's protocol with stand-in models, which at the paper's count is a job for a
    GPU. The cost, and each departure from the paper, are stated first.

    Args:
        name: An experiment, such as purify++/table-4, or a .toml file of your own. The names papers, purify++,
            mani-pure and findings run several, and take --data cifar10=SPEC,mnist=SPEC,imagenet=SPEC.
        listing: Name the experiments, and stop.
    """
    if listing:
        for each in experiment_names():
            result(each)
        return
    if name is None or config is None:
        raise UnperturbError("give an experiment from --list, with --data and --out")
    if name.lower() in GROUPS:
        _run_group(name.lower(), config)
        return
    from unperturb.evaluation.experiments.files import read_experiment

    experiment = read_experiment(name, trust_code=config.trust_code)
    _run(name, experiment, _checked(experiment, config))


def _run_group(group: str, config: ReproduceConfig) -> None:
    """One experiment's failure, such as a model that does not download, does not hold up the others."""
    from unperturb.evaluation.experiments.files import plan_group

    members, left_out = plan_group(group, config)
    members = [member._replace(config=_checked(member.experiment, member.config)) for member in members]
    if left_out:
        note(f"Left out, since --data does not name their data: {', '.join(left_out)}.")
    failed = []
    for number, member in enumerate(members, start=1):
        note(f"Experiment {number} of {len(members)}: {member.name}")
        try:
            _run(*member)
        except UnperturbError as error:
            note(f"Error: {error}")
            failed.append(member.name)
    if failed:
        raise UnperturbError(f"these did not finish: {', '.join(failed)}. The same command resumes them")


def _checked(experiment: "Experiment", config: ReproduceConfig) -> ReproduceConfig:
    from unperturb.evaluation.experiments.files import check_given_models, with_papers_models

    config = with_papers_models(experiment, config)
    config.check()
    check_given_models(experiment, config)
    return config


def _run(name: str, experiment: "Experiment", config: ReproduceConfig) -> None:
    from unperturb.evaluation.experiments.job import Reproduction

    job = Reproduction(name, experiment, config)
    for line in (*(f"Departure: {text}" for text in job.departures), *job.left_out):
        note(line)
    if report := carry_out(job, config.command_line(name), hint="--draws 1, the --max options"):
        _print(report)
        print_written(config, job.outputs)


def _print(report: Mapping[str, Any]) -> None:
    from unperturb.evaluation.reports.tables import cautions, claim_rows, experiment_table

    print_warnings(report["warnings"], result)
    caption, headings, rows, _ = experiment_table(report)
    result(f"{report['title']}. {caption}")
    table(headings, rows, numbers=(1,))
    for text, points, verdict in claim_rows(report):
        result(f"{text}: {verdict}, {points} points.")
    for line in cautions(report):
        result(line)
