"""`unperturb reproduce`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from unperturb.cli.running import carry_out, print_warnings, print_written
from unperturb.cli.terminal import note, result, table
from unperturb.errors import UnperturbError
from unperturb.evaluation.experiments.names import GROUPS, experiment_names
from unperturb.evaluation.options import ReproduceConfig
from unperturb.options import Flag

if TYPE_CHECKING:
    from unperturb.evaluation.experiments.experiment import Experiment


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
    from unperturb.evaluation.experiments.catalogue import read_experiment

    experiment = read_experiment(name, trust_code=config.trust_code)
    _run(name, experiment, _checked(experiment, config))


def _run_group(group: str, config: ReproduceConfig) -> None:
    """One experiment's failure, such as a model that does not download, does not hold up the others."""
    from unperturb.evaluation.experiments.groups import plan_group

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
    from unperturb.evaluation.experiments.catalogue import check_given_models, with_papers_models

    config = with_papers_models(experiment, config)
    config.check()
    check_given_models(experiment, config)
    return config


def _run(name: str, experiment: "Experiment", config: ReproduceConfig) -> None:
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
