"""`unperturb tune`."""

from functools import partial
from typing import Annotated

from cyclopts import Parameter

from unperturb.cli.options import MethodOptions, Repeated
from unperturb.cli.run_options import AttackOptions, RunOptions, command_line
from unperturb.cli.running import carry_out, print_report, print_written
from unperturb.cli.terminal import result
from unperturb.errors import UnperturbError


def tune(
    *,
    run: RunOptions,
    method: Annotated[str | None, Parameter(alias="--settings", group="Purifier")] = None,
    tries: Annotated[Repeated, Parameter(name="--try", group="Search")] = (),
    max_drop: Annotated[float, Parameter(group="Search")] = 0.15,
    attacking: AttackOptions | None = None,
    options: MethodOptions | None = None,
) -> None:
    """Search a method's settings, plot clean against robust accuracy, and write settings.toml.

    The file records its images, and `evaluate` and `certify` leave those out. By default there are 64, under
    pgd-transfer and a short pgd-eot.

    Args:
        method: The method to tune. By default auto, which suits the denoiser.
        tries: A setting and its values, such as sigma=0.2,0.3 or t=50,100. May be repeated: every combination is
            tried. By default, four sigmas, two step counts and two lams.
        max_drop: The most clean accuracy to give up against the bare classifier, from 0 to 1.
    """
    from unperturb.choices import parse_choice
    from unperturb.evaluation.plan import BARE
    from unperturb.jobs.lineup import Method, choose_method
    from unperturb.jobs.tune import OUTPUTS, SUITE, choose, make_candidates, write_choice
    from unperturb.loading.methods import AUTO

    if not 0 <= max_drop <= 1:
        raise UnperturbError(f"--max-drop is a share from 0 to 1, such as 0.1 for ten points, not {max_drop}")
    attacking, options, choice = attacking or AttackOptions(), options or MethodOptions(), method or AUTO
    suite = attacking.suite(SUITE)
    if not (attacks := attacking.attacks(suite)):
        raise UnperturbError("tune needs an attack")
    start = choose_method(choice, options.settings(), options.denoiser, trust_code=options.trust_code)
    candidates = make_candidates(start, tries, fixed=options.settings() | parse_choice(choice)[1])
    job = attacking.evaluation(
        run, options, {BARE: Method(BARE), **candidates}, attacks, suite, OUTPUTS, for_tuning=True
    )
    command = command_line("tune", run, attacking, options, method=method, max_drop=max_drop, **{"try": tries})
    if report := carry_out(job, run, command, hint="--preset quick", then=partial(write_choice, job, max_drop)):
        print_report(report)
        best, within_drop = choose(report, max_drop)
        if not within_drop:
            result(
                f"Warning: every candidate loses more than {max_drop:.0%} clean, so the least harmful was taken."
            )
        result(
            f"Chose {best.name}. Its figures here flatter it, since they chose it: evaluate it before quoting any."
        )
        print_written(run, (*OUTPUTS, "report.html"))
