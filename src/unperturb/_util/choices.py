"""A name with settings as one word, such as `ddpm,steps=3`."""

import json
import re
from collections.abc import Iterable
from typing import Any

from unperturb.errors import UnperturbError

_BEFORE_SETTING = re.compile(r",(?=\s*[\w-]+\s*=)")


def choice_name(text: str) -> str:
    return _BEFORE_SETTING.split(text)[0].strip()


def parse_choice(text: str) -> tuple[str, dict[str, Any]]:
    return choice_name(text), parse_assignments(_BEFORE_SETTING.split(text)[1:])


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if not (name and equals):
            raise UnperturbError(f"a setting is written NAME=VALUE, not {assignment!r}")
        if name in settings:
            raise UnperturbError(f"{name} is given twice")
        settings[name] = parse_value(text)
    return settings


def parse_value(text: str) -> Any:
    if fraction := re.fullmatch(r"(\d+\.?\d*)/([1-9]\d*)", text):
        return float(fraction[1]) / float(fraction[2])
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
