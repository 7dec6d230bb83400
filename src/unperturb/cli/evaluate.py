"""`unperturb evaluate`."""

from typing import Annotated

from cyclopts import Parameter

from unperturb.cli.options import MethodOptions, Repeated
from unperturb.cli.run_options import AttackOptions, RunOptions, command_line
from unperturb.cli.running import carry_out, print_report, print_written


def evaluate(
    *,
    run: RunOptions,
    method: Annotated[Repeated, Parameter(alias="--settings", group="Purifier")] = (),
    adversarial: Annotated[Repeated, Parameter(group="Attack")] = (),
    attacking: AttackOptions | None = None,
    options: MethodOptions | None = None,
) -> None:
    """Measure what defences are worth under attack, and write a report.

    With no --attack, the standard suite runs on 256 images, which is a job for a GPU. On a CPU, start with
    --preset quick. The cost is stated first. --method, --attack and --adversarial may be repeated.

    Args:
        method: purify++, mani-pure, freqpure, diffpure, ddpm, one-shot, reap, gdmp, cgdm, adp or clipure, with
            any settings of its own as in ddpm,steps=3; a .toml file from tune; or package.module:function for a
            recipe or a defence of your own. By default auto, which suits the denoiser. The bare classifier, none,
            is always included.
        adversarial: Score these attacked copies of the data's images, from `attack` or from another tool.
    """
    from unperturb.evaluation.plan import BARE
    from unperturb.jobs.lineup import choose_method
    from unperturb.loading.methods import AUTO

    attacking, options = attacking or AttackOptions(), options or MethodOptions()
    suite = attacking.suite()
    attacks = attacking.attacks(suite, usual=[] if adversarial and attacking.preset is None else None)
    methods = {
        choice: choose_method(choice, options.settings(), options.denoiser, trust_code=options.trust_code)
        for choice in (BARE, *(method or [AUTO]))
    }
    job = attacking.evaluation(run, options, methods, attacks, suite, adversarial=adversarial)
    command = command_line("evaluate", run, attacking, options, method=method, adversarial=adversarial)
    if report := carry_out(job, run, command, hint="--preset quick"):
        print_report(report)
        print_written(run, ("report.html", "report.json", "results.csv", "predictions.csv"))
