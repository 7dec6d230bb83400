"""`unperturb demo`."""

from unperturb.cli.terminal import note, note_hardware, progress_bar, result
from unperturb.deploy.options import DemoConfig


def demo(*, config: DemoConfig | None = None) -> None:
    """Attack some sample photos, purify them, and draw the result.

    It compares purify++, mani-pure and auto, unless you give a method or a setting. Without --offline, the first
    run downloads the classifier, which takes about 100 MB.
    """
    config = config or DemoConfig()
    config.check()
    from unperturb.deploy.demo import CAVEAT, Demo, draw

    job, examples = Demo(config), []
    note_hardware({**job.methods, "the model": job.classifier})
    note(job.title)
    with progress_bar() as progress:
        for photo in progress.track(job.photos, description="Attacking and purifying"):
            examples.append(example := job.attack_and_purify(photo))
            result(
                photo,
                f"clean: {example.clean.prediction}",
                f"attacked: {example.attacked.prediction}",
                *(f"{name}: {panel.prediction}" for name, panel in example.purified.items()),
            )
    draw(examples, job.title, config.file)
    for line in (*CAVEAT.splitlines(), f"Wrote {config.file}"):
        result(line)
