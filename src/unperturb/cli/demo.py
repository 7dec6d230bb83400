"""`unperturb demo`."""

from pathlib import Path

from unperturb.cli.options import Flag, PurifierOptions
from unperturb.cli.terminal import note, progress_bar, result
from unperturb.errors import UnperturbError
from unperturb.files import check_writable, expand_home


def demo(
    *,
    out: Path = Path("demo.png"),
    classifier: str | None = None,
    offline: Flag = False,
    seed: int = 0,
    overwrite: Flag = False,
    options: PurifierOptions | None = None,
) -> None:
    """Attack some sample photos, purify them, and draw the result.

    Without --offline, the first run downloads the classifier, about 100 MB.

    Args:
        out: The PNG to write, or a folder for demo.png.
        classifier: The classifier to attack. By default timm/resnet50.a1_in1k.
        offline: Use no network: attack the bundled CIFAR-10 classifier, on 32-pixel pictures.
        seed: Seeds the attack and the purifier.
        overwrite: Replace the output even if unperturb did not write it.
    """
    from unperturb.pictures.plan import check_replaceable

    options, out = options or PurifierOptions(), expand_home(out)
    if out.is_dir() or not out.suffix:
        out /= "demo.png"
    if out.suffix.lower() != ".png":
        raise UnperturbError(f"--out must be a .png file or a folder, not {out}")
    check_replaceable(out, overwrite=overwrite)
    check_writable(out.parent)

    purifier = options.load()
    from unperturb.errors import explained
    from unperturb.jobs.demo import ATTACK, CAVEAT, CIFAR_PHOTOS, PHOTOS, attack_and_purify, draw
    from unperturb.loading.classifiers import load_classifier

    classifier = classifier or ("cifar10-wrn" if offline else "timm/resnet50.a1_in1k")
    model = load_classifier(classifier, device=options.device)
    title = f"{classifier} under {ATTACK}, then {options.describe(purifier)}"
    note(title)
    rows = []
    with progress_bar() as progress:
        for photo in progress.track(CIFAR_PHOTOS if offline else PHOTOS, description="Attacking and purifying"):
            with explained(f"attack and purify the photo {photo}"):
                row = attack_and_purify(photo, purifier, model, seed)
            result(
                photo,
                f"clean: {row.clean.prediction}",
                f"attacked: {row.attacked.prediction}",
                f"purified: {row.purified.prediction}",
            )
            rows.append(row)
    draw(rows, title, out)
    for line in (*CAVEAT.splitlines(), f"Wrote {out}"):
        result(line)
