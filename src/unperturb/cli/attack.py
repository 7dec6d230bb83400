"""`unperturb attack`."""

from typing import Annotated

from cyclopts import Parameter

from unperturb.cli.options import MethodOptions
from unperturb.cli.run_options import AttackOptions, RunOptions, command_line
from unperturb.cli.running import carry_out, print_report, print_written
from unperturb.cli.terminal import note
from unperturb.errors import UnperturbError


def attack(
    *,
    run: RunOptions,
    method: Annotated[str, Parameter(alias="--settings", group="Purifier")] = "none",
    attacking: AttackOptions | None = None,
    options: MethodOptions | None = None,
) -> None:
    """Write adversarial images, as PNGs and as exact floats, that `evaluate --adversarial` scores again.

    One attack runs: by default pgd-transfer on the bare classifier, and pgd-eot on a defence.

    Args:
        method: The defence to attack, as `evaluate` takes it. none is the bare classifier, and auto the usual one.
    """
    from unperturb.evaluation.plan import BARE
    from unperturb.jobs.export_attack import OUTPUTS, export_attack
    from unperturb.jobs.lineup import choose_method

    attacking, options = attacking or AttackOptions(), options or MethodOptions()
    suite = attacking.suite()
    attacks = attacking.attacks(suite, usual=["pgd-transfer" if method == BARE else "pgd-eot"])
    if len(attacks) != 1:
        raise UnperturbError("attack writes the images of one --attack; evaluate runs several")
    if method == BARE and (options.denoiser or options.settings()):
        note("Warning: the purifier's options are unused, since without --method the bare classifier is attacked.")
    methods = {method: choose_method(method, options.settings(), options.denoiser, trust_code=options.trust_code)}
    job = attacking.evaluation(run, options, methods, attacks, suite, OUTPUTS)
    command = command_line("attack", run, attacking, options, method=method)
    if report := carry_out(job, run, command, hint="fewer --steps", then=lambda _: export_attack(job)):
        print_report(report)
        print_written(run, (*OUTPUTS, "report.html"))
