"""Fills templates of HTML, Markdown and LaTeX. Every value is escaped, since labels and paths are users' text."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&#~$]")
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
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(value))


def _latex(value: object) -> str:
    return (
        _one_line(value)
        .translate(_LATEX)
        .replace(r"$\ell$$\infty$", r"$\ell_\infty$")
        .replace(r"$\ell$2", r"$\ell_2$")
    )


def _one_line(value: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(value))
