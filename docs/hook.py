"""The MkDocs hook that fills the reference and the papers' results from the source and from `results/`.

Those pages are Jinja templates, which call the public functions here.
"""

import dataclasses
import inspect
import io
import json
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from docstring_parser import google
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from mkdocs.structure.files import File

from unperturb import load_purifier
from unperturb.attacks.attack import Attack
from unperturb.attacks.registry import ATTACKS, PRESETS
from unperturb.cli.app import app
from unperturb.defences.registry import METHODS
from unperturb.deploy.options import ServeConfig
from unperturb.deploy.pipeline import Pipeline
from unperturb.deploy.server import Server
from unperturb.evaluation.experiments import figures
from unperturb.evaluation.experiments.files import read_experiment
from unperturb.evaluation.options import experiment_names
from unperturb.evaluation.reports import tables
from unperturb.evaluation.reports.figures import tidy
from unperturb.models import specs
from unperturb.parts import GaussianDenoiser, ManiNoise, Round
from unperturb.purify.settings import _SOLVERS

DOCS = Path(__file__).parent
TEMPLATES = ("reference/", "results/", "papers.md")
FROM_ROOT = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
PLOTS = ("findings/views", "findings/cost", "mani-pure/figure-6")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return render(markdown) if page.file.src_uri.startswith(TEMPLATES) else markdown


def on_page_content(html: str, **_: Any) -> str:
    """A browser would break an interval at its dash."""
    return re.sub(r"\(\d+–\d+\)", r'<span style="white-space: nowrap">\g<0></span>', html)


def on_files(files: Any, config: Any) -> None:
    for page, source in FROM_ROOT.items():
        text = (DOCS.parent / source).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    for name in PLOTS:
        _plot(_report(name)).savefig(buffer := io.BytesIO(), format="png", dpi=120)
        files.append(File.generated(config, f"results/{name}.png", content=buffer.getvalue()))


def render(template: str) -> str:
    return jinja2.Template(template, undefined=jinja2.StrictUndefined).render(globals())


# Text from the source.


def find(name: str) -> Any:
    return pkgutil.resolve_name(f"unperturb.{name}")


def prose(thing: Any) -> str:
    """A docstring without its list of arguments."""
    text = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(thing) or "")[0]
    return re.sub(r"(?m)^  (?=\S)", "    ", text)  # MkDocs wants a list's further lines in by four


def details(name: str) -> str:
    """A docstring without its first paragraph, which is for those who read the code."""
    return prose(find(name)).partition("\n\n")[2]


def _meanings(*things: Any) -> dict[str, str]:
    """From their `Args` and `Attributes`, and their bases'. The first that describes a name counts."""
    documented = [each for thing in things for each in getattr(thing, "__mro__", [thing])]
    parsed = (google.parse(inspect.cleandoc(each.__doc__ or "")) for each in reversed(documented))
    return {each.arg_name: each.description for docstring in parsed for each in docstring.params}


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = [[" ".join(str(cell).split()).replace("|", r"\|").replace("*", r"\*") for cell in row] for row in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells) + "\n\n" if cells[2:] else ""


def _text(value: Any) -> str:
    """As it is written on the command line."""
    if isinstance(value, float):
        return f"{255 * value:g}/255" if 0 < value < 0.1 and (255 * value).is_integer() else f"{value:.3g}"
    return json.dumps(value, separators=(",", ":")) if isinstance(value, bool | tuple) else str(value)


def _code(*values: Any) -> str:
    return ", ".join(f"`{_text(value)}`" for value in values if value is not None)


def _words(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_text(value)}" for name, value in settings.items() if value is not None]


def _settings(defaults: Mapping[str, Any], meanings: Mapping[str, str]) -> str:
    """A setting without a meaning stops the build."""
    rows = ([_code(name), _code(default), meanings[name]] for name, default in defaults.items())
    return _table(["Setting", "Default", "Meaning"], rows)


def _flags_as_code(text: str) -> str:
    return re.sub(r"`[^`]*`|(?<![\w-])--[a-z][a-z-]*", lambda found: f"`{found[0].strip('`')}`", text)


# Commands.


def _flags(command: Any) -> list[Any]:
    return [each for each in command.assemble_argument_collection(parse_docstring=True) if each.show]


def commands(parent: Any = app, *path: str) -> str:
    text = ""
    for name in filter(str.isalpha, parent):
        if (command := parent[name]).default_command is None:
            text += commands(command, *path, name)
            continue
        text += f"## {' '.join([*path, name])}\n\n{_flags_as_code(prose(command.default_command))}\n\n"
        groups = defaultdict(list)
        for flag in sorted(_flags(command), key=lambda flag: flag.parameter.group[0].sort_key or 0):
            default = _code(flag.field_info.default) if flag.show_default else ""
            row = [
                _code(*flag.names),
                "required" if flag.required else default,
                _flags_as_code(flag.parameter.help),
            ]
            groups[flag.parameter.group[0].name].append(row)
        text += "".join(_table([group, "Default", "Meaning"], rows) for group, rows in groups.items())
    return text


def experiments() -> str:
    rows = ([_code(name), (each := read_experiment(name)).title, each.data] for name in experiment_names())
    return _table(["Name", "What it shows", "Data"], rows)


# Methods and models.

_SHARED = ("sigma", "t", "steps", "lam", "noise", "solver", "guides", "copies", "resize")


def shared_settings() -> str:
    flags = {flag.name.removeprefix("--"): flag.parameter.help for flag in _flags(app["purify"])}
    meanings = _meanings(Round) | flags | {"solver": f"One of {_code(*_SOLVERS)}. The method keeps its `lam`."}
    return _table(["Setting", "Meaning"], ([_code(name), _flags_as_code(meanings[name])] for name in _SHARED))


def solvers() -> str:
    return _table(["Solver", "Step"], ([_code(name), prose(each)] for name, each in _SOLVERS.items()))


def _purifier(name: str) -> Any:
    return load_purifier(name, GaussianDenoiser(), device="cpu")


def diffusion_defaults() -> str:
    names, rows = {solver: name for name, solver in _SOLVERS.items()}, []
    for name in (name for name, entry in METHODS.items() if entry.denoises):
        last = (purifier := _purifier(name)).rounds[-1]
        sigma = " or ".join(dict.fromkeys(_text(last.sigmas[0] * each) for each in (1, last.photo_factor)))
        steps, solver = len(last.sigmas) - 1, last.solver
        how = [_code(names.get(type(solver))), _text(getattr(solver, "lam", ""))] if steps > 1 else ["", ""]
        rows.append([_code(name), sigma, steps, *how, purifier.calls])
    return _table(["Method", "Sigma", "Steps", "Solver", "λ", "Calls"], rows)


def methods() -> str:
    text = ""
    for name, entry in METHODS.items():
        function, parts = entry.load(), []
        parameters = inspect.signature(function).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
        if entry.denoises:
            first = _purifier(name).rounds[0]
            parts = [first.noise, *first.guides]
            defaults |= {name: value for part in parts for name, value in vars(part).items()}
            defaults = {name: value for name, value in defaults.items() if name not in _SHARED}
        defaults |= {name: spec for name, spec in entry.models.items() if spec}
        text += f"### {name}\n\n{prose(function)}\n\n" + _settings(defaults, _meanings(function, *map(type, parts)))
        if entry.purifier:
            text += f"Its setting `purifier`, by default `{entry.purifier}`, is a method that gets the rest. "
        for setting, values in entry.grid.items():
            text += f"By default, `tune` tries `{setting}` at {', '.join(map(_text, values))}.\n\n"
    return text


def mani_settings() -> str:
    return _code(*vars(ManiNoise()))


def bundled_models() -> str:
    """Each card's first sentence says what its model is."""
    rows = []
    for folder in sorted(specs.FOLDER.glob("*@*")):
        card, name = (folder / "README.md").read_text(encoding="utf-8"), folder.name.partition("@")[0]
        summary = re.split(r"\s(?:Give this|Use it|Their cards)", card.split("\n\n")[1])[0]
        rows.append([_code(name if specs.LATEST[name] == folder.name else None, folder.name), summary])
    return _table(["Name", "What it is"], rows)


def model_formats() -> str:
    rows = ([each.summary, _code(*each.options)] for each in specs.CLASSIFIER_FORMATS.values())
    return _table(["The spec names", "Its options"], rows)


def checkpoints() -> str:
    rows = ([_code(name), each.summary, each.licence] for name, each in specs.CHECKPOINTS.items())
    return _table(["Name", "What it is", "Licence"], rows)


# Attacks.


def attack_list() -> str:
    rows = []
    for name, entry in ATTACKS.items():
        link, view = f"[`{name}`](#{entry.load().__name__.lower()})", "" if entry.honest else entry.view
        rows.append(
            [link, _code(entry.attacker()), view, ", ".join([entry.summary, *map(_code, _words(entry.settings))])]
        )
    return _table(["Attack", "Attacker", "View", "What it is"], rows)


def common_attack_settings() -> str:
    fields = (each for each in dataclasses.fields(Attack) if each.compare)
    return _settings({x.name: x.default for x in fields if x.default is not dataclasses.MISSING}, _meanings(Attack))


def optimisers() -> str:
    text = ""
    for optimiser in dict.fromkeys(entry.load() for entry in ATTACKS.values()):
        names = [name for name, entry in ATTACKS.items() if entry.load() is optimiser]
        norm = ATTACKS[names[0]].norm
        text += f"### {optimiser.__name__}\n\n{prose(optimiser)}\n\n"
        text += f"It runs as {_code(*names)}{f', in `{norm}` only' * bool(norm)}.\n\n"
        text += _settings(dataclasses.asdict(optimiser()), _meanings(optimiser))
    return text


def _suite(suite: Mapping[str, Mapping[str, Any]]) -> str:
    return _code(*(",".join([word, *_words(settings)]) for word, settings in suite.items()))


def presets() -> str:
    text = ""
    for name, preset in PRESETS.items():
        time = f", or as many as fit in {preset.seconds // 60} minutes" if preset.seconds else ""
        text += f"### {name}\n\n- It takes {preset.count:,} images{time}, with `--draws {preset.draws}`.\n"
        text += f"- It runs {_suite(preset.attacks)}.\n"
        text += "- It adds the attacks that are made for a defence.\n" * (preset.tailored is not None)
        text += f"- On a model without gradients, it runs {_suite(preset.black_box)} instead.\n\n"
    return text


# The server, which opens no socket here.


def _server() -> Server:
    config = ServeConfig(classifier="cifar10-wrn", method="jpeg", reply="full", device="cpu")
    return Server(Pipeline.load(config, print), config, None)


def routes() -> str:
    text = ""
    for path, verbs in _server()._app().openapi()["paths"].items():
        for verb, route in verbs.items():
            text += f"### {verb.upper()} {path}\n\n{route['description']}\n\n"
            refusals = ([code, each["description"]] for code, each in route["responses"].items() if code != "200")
            text += _table(["Status", "Cause"], refusals)
    return text


def reply() -> str:
    fields = find("deploy.pipeline:Verdict").model_fields
    return _table(["Field", "Meaning"], ([_code(name), each.description] for name, each in fields.items()))


def metrics() -> str:
    rows = (
        [_code(each.name + "_total" * (each.type == "counter")), each.type, _flags_as_code(each.documentation)]
        for each in _server()._metrics.registry.collect()
        if each.name.startswith("unperturb")
    )
    return _table(["Metric", "Kind", "Meaning"], rows)


# Stored files.


def keys(name: str) -> str:
    """Those that a pydantic model declares itself."""
    model = find(name)
    rows = ([_code(key), _meanings(model)[key]] for key in inspect.get_annotations(model))
    return f"{prose(model)}\n\n{_table(['Key', 'Meaning'], rows)}"


# The papers' results. Each file is a report.json of `reproduce`.


def _report(name: str) -> dict[str, Any]:
    return json.loads((DOCS / "results" / f"{name}.json").read_text(encoding="utf-8"))


def result(report: Mapping[str, Any]) -> str:
    text = f"{report['title']}."
    if report["results"]:
        table = tables.experiment_table(report)
        text += f" {table.caption}\n\n{_table(table.headings, table.rows)}"
    text += "\n\n" + _table(["Claim", "Paired difference in points", "Verdict"], tables.claim_rows(report))
    notes = [*report["departures"], *report["notes"]]
    text += "".join(f"{_flags_as_code(note)} " for note in notes)
    return f"{text}\n\n```sh\n{report['command']}\n```\n\n"


def results(group: str) -> str:
    text, names = "", [path.stem for path in (DOCS / "results" / group).glob("*.json")]
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(3), name)):
        report = _report(f"{group}/{name}")
        text += f"### {group} {name}{' †' * report.get('transcribed', False)}\n\n{result(report)}"
    return text


def plot(name: str, description: str) -> str:
    return f"![{description}](results/{name}.png)"


def _plot(report: Mapping[str, Any]) -> Figure:
    """The experiment's own figure, or else a group of bars for each column."""
    experiment = read_experiment(report["experiment"]) if report["experiment"] in experiment_names() else None
    if experiment and experiment.figure == "curves":
        return figures.curves(experiment, report["results"])
    if experiment and experiment.figure == "cost":
        return figures.accuracy_against_cost(report["results"])
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(report["rows"])
    for number, row in enumerate(report["rows"]):
        own = [each for each in report["results"] if each["row"] == row["label"]]
        x = [report["columns"].index(each["column"]) + (number + 0.5) * width - 0.4 for each in own]
        axes.bar(x, [each["accuracy"] for each in own], 0.9 * width, label=row["label"])
        axes.vlines(x, *zip(*(each["interval"] for each in own), strict=True), color="black", linewidth=1)
    axes.set_xticks(range(len(report["columns"])), report["columns"])
    axes.set(ylabel="accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
