"""`unperturb certify`."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from unperturb.cli.options import PurifierOptions
from unperturb.cli.run_options import RunOptions, command_line
from unperturb.cli.running import carry_out, print_written
from unperturb.cli.terminal import plural, result, table
from unperturb.files import expand_home

_USUAL_COUNT = 100
_USUAL_RADII = (0, 0.125, 0.25, 0.5, 0.75, 1)


@Parameter(name="*", group="Purifier")
@dataclass(frozen=True, kw_only=True)
class CertifiedOptions(PurifierOptions):
    method: Annotated[str | None, Parameter(alias="--settings")] = None
    "one-shot (the default), ddpm, diffpure, purify++, package.module:function, or a .toml file from tune."


def certify(
    *,
    run: RunOptions,
    draws: int = 1000,
    guess_draws: int = 100,
    alpha: float = 0.001,
    radius: Annotated[tuple[float, ...], Parameter(negative=(), show_default=False)] = (),
    options: CertifiedOptions | None = None,
) -> None:
    """Prove, by randomised smoothing, that no attack within an l2 radius changes an image's class.

    The default method here is one-shot, on 100 images. Methods that see the image other than through white
    noise, such as mani-pure and freqpure, are refused. --sigma 0.5 is a pixel noise of 0.25.

    Args:
        draws: For each image's bound. More of them allow larger radii.
        guess_draws: To choose each image's class.
        alpha: The chance that a certificate is wrong.
        radius: Give the certified accuracy here, for pixels in [0, 1]. May be repeated.
    """
    from unperturb.evaluation.smoothing import Smoothing
    from unperturb.jobs.certify import Certification
    from unperturb.jobs.lineup import choose_method
    from unperturb.reports.tables import percent

    options, smoothing = options or CertifiedOptions(), Smoothing(draws, guess_draws, alpha)
    name = options.method or "one-shot"
    method = choose_method(name, options.settings(), options.denoiser, trust_code=options.trust_code)
    study = run.study({name: method}, options, usual_count=_USUAL_COUNT)
    job = Certification(study, smoothing, list(radius or _USUAL_RADII), expand_home(run.out))
    command = command_line(
        "certify", run, options, draws=draws, guess_draws=guess_draws, alpha=alpha, radius=radius
    )
    if report := carry_out(job, run, command, hint="fewer --draws"):
        result(f"Certified accuracy in % on {plural(report['data']['count'], 'image')}, with 95% intervals")
        table(
            ("ℓ2 radius", "accuracy"), [(f"{row['radius']:g}", percent(row)) for row in report["results"]], (0, 1)
        )
        result(
            f"It abstained on {report['abstained']:.0%}. At a pixel noise of {report['pixel_sigma']:.3g}, "
            f"{draws:,} draws can certify up to {report['largest_radius']:.3g}."
        )
        result("A certificate is for the majority over the noise, not for a single draw.")
        print_written(run, ("certified.png", "certificates.csv", "report.json"))
