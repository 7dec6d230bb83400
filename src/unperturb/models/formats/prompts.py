"""The class names and prompt templates of a zero-shot classifier."""

import os
from collections.abc import Sequence

from unperturb._util.files import expand_home, read_text
from unperturb.errors import UnperturbError, explained
from unperturb.models.formats.research_classifiers import CIFAR10_LABELS
from unperturb.models.formats.specs import Spec

Lines = Spec | Sequence[str]
_MOST_PROMPTS = 2_000_000  # ImageNet-21k under all 80 templates has 1.7 million
_LARGEST_FILE = 10_000_000


def read_prompts(classes: Lines | None, templates: Lines | None) -> tuple[list[str], list[str], list[str]]:
    """Each class's label, its name in prompts, and the templates."""
    if classes is None or classes == "imagenet":
        from open_clip import IMAGENET_CLASSNAMES
        from timm.data import ImageNetInfo

        # CLIP's names suit prompts better, and WordNet's are those that data sets use.
        labels, names = list(ImageNetInfo().label_descriptions()), list(IMAGENET_CLASSNAMES)
    else:
        labels = names = list(CIFAR10_LABELS) if classes == "cifar10" else _lines(classes, "classes")
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise UnperturbError("classes must be two or more different names, one a line")
    if templates is None:
        forms = ["a photo of a {}."]
    else:
        forms = imagenet_templates() if templates == "imagenet" else _lines(templates, "templates")
    if not forms or not all("{}" in form for form in forms):
        raise UnperturbError("each template must hold {}, where the class's name goes")
    if len(names) * len(forms) > _MOST_PROMPTS:
        raise UnperturbError(f"the classes and templates make over {_MOST_PROMPTS:,} prompts")
    return labels, names, forms


def imagenet_templates() -> list[str]:
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]


def _lines(given: Lines, what: str) -> list[str]:
    if isinstance(given, str | os.PathLike):
        path = expand_home(given)
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            raise UnperturbError(f"{what} must be a list or a text file of under 10 MB, and {path} is neither")
        with explained(f"read {path}", UnicodeError):
            given = read_text(path).splitlines()
    if not (isinstance(given, Sequence) and all(isinstance(line, str) for line in given)):
        raise UnperturbError(f"{what} must be a list of strings or a text file, not {given!r}")
    return [line.strip() for line in given if line.strip()]
