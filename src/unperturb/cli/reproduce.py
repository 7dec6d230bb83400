"""`unperturb reproduce`."""

from collections.abc import Mapping
from typing import Annotated, Any

from cyclopts import Parameter

from unperturb._util.errors import UnperturbError
from unperturb.cli.running import carry_out, print_warnings, print_written
from unperturb.cli.terminal import note, result, table
from unperturb.config.experiments import ReproduceConfig
from unperturb.config.options import Flag
from unperturb.evaluation.experiments.names import experiment_names


def reproduce(
    name: Annotated[str | None, Parameter(completer=lambda _context: experiment_names())] = None,
    /,
    *,
    listing: Annotated[Flag, Parameter(name="--list")] = False,
    config: ReproduceConfig | None = None,
) -> None:
    """Make a table or figure of Purify++ or MANI-Pure, with the paper's figures beside ours.

    By default it follows the paper's protocol with small stand-in models, which at the paper's count is a job for a
    GPU. The cost, and each departure from the paper, are stated first.

    Args:
        name: An experiment, such as purify++/table-4, or a .toml file of your own.
        listing: Name the experiments, and stop.
    """
    if listing:
        for each in experiment_names():
            result(each)
        return
    if name is None or config is None:
        raise UnperturbError("give an experiment from --list, with --data and --out")
    from unperturb.evaluation.experiments.catalogue import check_given_models, read_experiment

    experiment = read_experiment(name, trust_code=config.trust_code)
    config.check()
    check_given_models(experiment, config)
    from unperturb.evaluation.experiments.documents import DOCUMENTS
    from unperturb.evaluation.experiments.job import Reproduction

    job = Reproduction(name, experiment, config)
    for line in (*(f"Departure: {text}" for text in job.departures), *job.left_out):
        note(line)
    if report := carry_out(job, config.command_line(name), hint="--draws 1, the --max options"):
        _print(report)
        print_written(config, DOCUMENTS)


def _print(report: Mapping[str, Any]) -> None:
    from unperturb.evaluation.experiments.documents import caption, cautions, difference, table_lines

    print_warnings(report["warnings"], result)
    result(f"{report['title']}. {caption(report)}")
    rows = [
        (line.label, line.calls, *(f"{ours} [{paper}]".strip() if paper else ours for ours, paper in line.entries))
        for line in table_lines(report)
    ]
    table(("", "calls", *report["columns"]), rows, numbers=(1,))
    for claim in report["claims"]:
        result(f"{claim['text']}: {claim['verdict']}, {difference(claim)} points.")
    for line in cautions(report):
        result(line)
