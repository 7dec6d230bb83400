"""Reports as HTML, Markdown and LaTeX. Every value is escaped, since labels and paths are users' text."""

import base64
import io
import re
import unicodedata
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from unperturb._util.files import atomic_write
from unperturb._util.words import duration
from unperturb.errors import require_extra
from unperturb.evaluation.judge import Shown
from unperturb.evaluation.reports import tables
from unperturb.evaluation.reports.figures import save_figure
from unperturb.evaluation.reports.verdict import without_table

_THUMBNAIL = 112
_COUNT_QUERIES = ("rays", "hop-skip-jump")  # each of whose steps is one query


class Report(dict[str, Any]):
    """The contents of report.json. In a notebook it displays as its verdict.

    A share runs from 0 to 1, and each `interval` is a 95% interval over images. These keys say what was found:

    - `verdict` is the answer in words: the table of attackers, an empty line, and one paragraph on each line.
    - `attackers` has, for each `method` and `attacker`, the row of `results` that is lowest. Its `images` has
      each image's score.
    - `results` has a row for each method and attack, at the largest budget.
    - `warnings` has each warning's `code` and `message`, and any `method` and `attack` that it concerns.
    - `failures` has each `check` for CI that failed, with its row, its `value`, the `limit` and a `message`.
    - `fail_under` has the floors that were asked for, and `baseline` says how many `images` and `figures` were
      compared, and the `largest_drop` of any accuracy.
    - `falls_at` has the `median` of the least budget that breaks an image on the bare model. Null stands for more
      than the run's budget.
    - `comparisons` has the paired `difference` of each `method` `against` each other, clean and in the worst case.
    - `budgets` has the threat and the `results` of each budget, if there are several.
    - `retries` has, for each random method, the chance that each number of `tries` is all right.
    - `by_group` has the main figures for each `group`, which is a class or a top folder.
    - `images` has the images' `ids`, `fingerprints` and `groups`, and their `scores` in every row.
    - `progress` has each attack's mean `loss` and `accuracy` over its `steps`, as the attacker saw them.
    - `milliseconds` has each method's time for each image of a batch, with the model.
    - `cost` has the most `network_calls` that the run could make, and how many of them are `with_gradient`.

    These keys say what was run:

    - `format_version` is that of the report, which may gain keys within one version.
    - `reference` is `labels`, or `clean-answers` if any image was compared with the model's own answer. Every
      `accuracy` is then an agreement, and keeps its name.
    - `task` is what the model's output means. Beside it stands any `prompt` or `min_cosine`.
    - `threat` has the `norm`, `eps` as you wrote it, and `eps_value`.
    - `attacks` and `methods` have the settings of each. A purifier also has its `sigma` and `calls`.
    - `data` has the set's `name`, the `count` of images, how many are `labelled` and `available`, their `shapes`
      and a `fingerprint`.
    - `classifier` has the model's `name`, its number of `classes` and a hash of its `weights`. It says whether the
      model is `differentiable`, and for an ONNX file how it gets its `gradients`.
    - `transfer_from` has the other model, if there is one, and says whether its `features` were attacked.
    - `shortcuts` says whether attacks left a random defence's images early, as those of the preset quick do.
    - `device` and `workers` say where the work ran, with a GPU's `name` and the networks' `precisions`.
    - `seed`, `generator`, `draws`, `batch_size`, `precision`, `versions` and `command` are what repeats the run.

    Each row of `results` has these keys:

    - `method`, `attack` and `attacker` name the row. The attack `none` is the clean row. The attack `worst` takes
      each image's most harmful version, which is chosen on other draws, so it can be slightly above a single
      attack's row.
    - `view` is what the attack saw of the defence.
    - `accuracy` is the mean over `count` images and `draws` fresh draws, which is what one call achieves.
    - `majority_vote` is the accuracy of a vote over those draws.
    - `worst_of` is the chance that so many `tries` are all right, for an attacker who sends an image again.
    - `psnr` and `ssim` say how close the model's input was to the clean image, on the first draw.
    - `flagged` is the `share` of draws that a gate took for attacked.
    - `target_hit` is the `share` of answers that were a targeted attack's target. The row's accuracy still counts
      any wrong answer for the attacker.
    - `own_budget` is that of an attack which ignores eps. Such a row is no part of `worst`.
    - `warnings` has the codes of the warnings that put the row in doubt.
    """

    def to_dataframe(self) -> Any:
        """The results as a pandas DataFrame, with the rows and columns of results.csv."""
        require_extra("pandas", "pandas", feature="to_dataframe")
        import pandas

        return pandas.DataFrame(tables.flat_results(self))

    def _repr_html_(self) -> str:
        return _evaluation_html("summary", self)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a mapping that loads anywhere, even by `torch.load`, which trusts no class of ours."""
        return OrderedDict, (), None, None, iter(self.items())


def write_page(
    path: Path,
    report: Mapping[str, Any],
    headings: Sequence[str],
    shown: Mapping[tuple[str, str], Iterable[Shown]],
    seconds: float,
    chart: bytes | None,
) -> None:
    """One file that needs nothing else. `headings` has the right answer of each image that is `shown`."""
    gallery: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for (method, attack), images in shown.items():
        gallery.setdefault(method, {})[attack] = [_thumbnails(each) for each in images]
    groups = {method: tables.worst_groups(report, method) for method in report["methods"]}
    asking = [name for name, attack in report["attacks"].items() if attack["attack"] in _COUNT_QUERIES]
    more = {"groups": groups, "asking": asking, "headings": headings, "gallery": gallery, "time": duration(seconds)}
    _write(path, _evaluation_html("report", report, chart=chart and _data_url(chart), **more))


def write_latex(path: Path, report: Mapping[str, Any]) -> None:
    shown = [tables.attacker_table(report), tables.attack_table(report)]
    shown += [tables.budget_table(report)] if report["budgets"] else []
    _write(path, render(__package__, "report.tex", {"tables": shown, "figure": None}))


def write_experiment(folder: Path, report: Mapping[str, Any], figure: Figure | None) -> None:
    if figure is None:
        (folder / "figure.png").unlink(missing_ok=True)  # an earlier report's
    table, claims = tables.experiment_table(report), tables.claim_rows(report)
    sections = {
        "Warnings": [tables.warning_text(warning) for warning in report["warnings"]],
        "Departures from the protocol": report["departures"],
        "Attacks": tables.experiment_attacks(report),
        "Notes": [*report["notes"], *tables.cautions(report)],
    }
    picture = figure and _data_url(save_figure(figure, folder / "figure.png"))
    contents = {"report": report, "table": table, "claims": claims, "sections": sections, "figure": picture}
    for suffix in ("html", "md"):
        _write(folder / f"report.{suffix}", render(__package__, f"experiment.{suffix}", contents))
    title = report["title"] + (f" ({report['source']})" if report["source"] else "")
    notes = [f"{text}: {verdict}, {points} points." for text, points, verdict in claims]
    notes += [" ".join([f"{heading}.", *items]) for heading, items in sections.items() if items]
    table = table._replace(caption=f"{title}. {table.caption}", notes=[*notes, report["command"] or ""])
    latex = render(__package__, "report.tex", {"tables": [table], "figure": figure and report["title"]})
    _write(folder / "report.tex", latex)


def _evaluation_html(name: str, report: Mapping[str, Any], **more: Any) -> str:
    contents = {
        "report": report,
        "threat": tables.threat_text(report["threat"]),
        "measure": tables.measure(report),
        "table": tables.attacker_table(report),
        "lowest": tables.lowest_rows(report),
        "who": tables.WHO,
        "paragraphs": without_table(report),
        "upper_bound": tables.UPPER_BOUND,
        "footnotes": list(tables.footnotes(report)),
        "budget_rows": tables.budget_table(report).rows,
    }
    filters: dict[str, Any] = {
        "percent": tables.percent,
        "subject": tables.subject,
        "hardware": tables.hardware_text,
    }
    return render(__package__, f"{name}.html", contents | more, filters)


def _thumbnails(shown: Shown) -> dict[str, Any]:
    """What the model saw is drawn only if it differs."""
    given, seen, *_ = shown
    changed = seen.ndim == 3 and len(seen) in (1, 3) and not np.array_equal(given, seen)
    return shown._asdict() | {"given": _thumbnail(given), "seen": _thumbnail(seen) if changed else None}


def _thumbnail(image: NDArray[Any]) -> str:
    levels = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
    picture = Image.fromarray(levels[0] if len(levels) == 1 else levels[:3].transpose(1, 2, 0))
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(buffer := io.BytesIO(), "PNG")
    return _data_url(buffer.getvalue())


def _data_url(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


# Filling templates.

_MARKDOWN = re.compile(r"[\\`*_<>|&#~$]|\](?=[(\[:])")  # other brackets make no link
_GREEK = {letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεζηθκμνξπρστφχψω"}
_SYMBOLS = {"λ": "lambda", "ℓ": "ell", "∞": "infty", "×": "times", "±": "pm", "≤": "le", "≥": "ge", "≈": "approx"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"$\\{name}$" for character, name in (_GREEK | _SYMBOLS).items()}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "-": "-{}"}
    | {"−": "$-$", "–": "--", "§": r"\S{}", "′": "$'$", '"': r"\texttt{\char34}"}
)


def render(
    package: str, name: str, contents: Mapping[str, Any], filters: Mapping[str, Callable[..., Any]] = {}
) -> str:
    """Fills the package's `templates/<name>.jinja`. The name's suffix gives the language."""
    escape = {"md": _markdown, "tex": _latex}.get(name.rpartition(".")[2])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "templates"),
        autoescape=escape is None,
        finalize=escape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= filters
    if escape is _latex:  # which is full of Jinja's usual braces
        environment = environment.overlay("<%", "%>", "<<", ">>", "<#", "#>")
    return environment.get_template(f"{name}.jinja").render(contents)


def _markdown(value: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", tables.one_line(value))


def _latex(value: object) -> str:
    return (
        tables.one_line(value)
        .translate(_LATEX)
        .replace(r"$\ell$$\infty$", r"$\ell_\infty$")
        .replace(r"$\ell$2", r"$\ell_2$")
    )
