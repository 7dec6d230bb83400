"""`unperturb reproduce`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unperturb.cli.options import Flag, Repeated
from unperturb.cli.run_options import DataOptions, command_line
from unperturb.cli.running import carry_out, print_warnings, print_written
from unperturb.cli.terminal import note, result, table
from unperturb.errors import UnperturbError
from unperturb.reproduction.names import experiment_names


@Parameter(name="*", group="Models")
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    classifier: str | None = None
    "The experiment's main classifier."

    denoiser: str | None = None
    "Its main denoiser."

    model: Repeated = ()
    "Any other of its models, as NAME=SPEC. This also fills a row that the paper only quotes. May be repeated."

    precision: str = "auto"
    "The denoisers' precision: auto, float32, bfloat16, float16 or float64."

    device: str = "auto"
    "auto, cpu, cuda or cuda:N."

    trust_code: Flag = False
    "Let an experiment file name a package.module:function to run."

    def specs(self) -> dict[str, str]:
        specs = {name: spec for name in ("classifier", "denoiser") if (spec := getattr(self, name)) is not None}
        for text in self.model:
            name, equals, spec = (part.strip() for part in text.partition("="))
            if not (name and equals and spec):
                raise UnperturbError(f"--model takes NAME=SPEC, not {text!r}")
            if name in specs:
                raise UnperturbError(f"the model {name} is given twice")
            specs[name] = spec
        return specs


@Parameter(name="*", group="Cheaper than the paper")
@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    draws: int | None = None
    "The fresh draws on which each image is scored."

    max_attack_steps: int | None = None
    "The most steps or queries in an attack."

    max_eot: int | None = None
    "The most draws, or SPSA directions, in an attack's step."

    max_method_steps: int | None = None
    "The most steps in a method's round. It still starts from the same noise."

    skip: Repeated = ()
    "Leave out the rows and columns with this text in their label. May be repeated."


def reproduce(
    name: str | None = None,
    /,
    *,
    listing: Annotated[Flag, Parameter(name="--list")] = False,
    run: DataOptions | None = None,
    store: Annotated[Path | None, Parameter(group="Run")] = None,
    models: ModelOptions | None = None,
    limits: LimitOptions | None = None,
) -> None:
    """Make a table or figure of Purify++ or MANI-Pure, with the paper's figures beside ours.

    By default it follows the paper's protocol with small stand-in models, which at the paper's count is a job for a
    GPU. The cost, and each departure from the paper, are stated first.

    Args:
        name: An experiment, such as purify++/table-4, or a .toml file of your own.
        listing: Name the experiments, and stop.
        store: Keep finished work here. Experiments with the same store share attacks and scores.
    """
    if listing:
        for each in experiment_names():
            result(each)
        return
    if name is None or run is None:
        raise UnperturbError("give an experiment from --list, with --data and --out")
    from unperturb.jobs.lineup import Lineup
    from unperturb.reproduction.catalogue import read_experiment
    from unperturb.reproduction.cells import Limits
    from unperturb.reproduction.documents import DOCUMENTS
    from unperturb.reproduction.job import Reproduction

    models, limits = models or ModelOptions(), limits or LimitOptions()
    experiment = read_experiment(name, trust_code=models.trust_code)
    job = Reproduction(
        name,
        experiment,
        run.selection(usual_count=experiment.count, usual_size=experiment.size),
        run.out.expanduser(),
        models=models.specs(),
        lineup=Lineup("", {}, models.precision, models.device),
        limits=Limits(
            attack_steps=limits.max_attack_steps,
            eot=limits.max_eot,
            method_steps=limits.max_method_steps,
            skip=limits.skip,
        ),
        draws=limits.draws,
        store=store and store.expanduser(),
        trust_code=models.trust_code,
    )
    for line in (*(f"Departure: {text}" for text in job.departures), *job.left_out):
        note(line)
    command = command_line(["reproduce", name], run, models, limits)
    if report := carry_out(job, run, command, hint="--draws 1, the --max options"):
        _print(report)
        print_written(run, DOCUMENTS)


def _print(report: Mapping[str, Any]) -> None:
    from unperturb.reproduction.documents import caption, cautions, difference, table_lines

    print_warnings(report)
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
