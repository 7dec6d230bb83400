"""A training run's settings, from a recipe file and from flags."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from unperturb._util.checked import setting_error
from unperturb._util.files import expand_home, read_table
from unperturb._util.user_code import refuse_code
from unperturb.errors import UnperturbError, explained
from unperturb.models.formats.specs import beside
from unperturb.training.settings import DataSettings, TrainingSettings

FORMAT_VERSION = 1
_USUAL_MINUTES = 10
Kind = TypeVar("Kind", bound=TrainingSettings)


def training_settings(
    kind: type[Kind],
    recipe: Path | None,
    flags: Mapping[str, Any],
    *,
    trust_code: bool = False,
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Kind:
    """Flags replace the recipe's values. Those that describe data apply to each of its data sets.

    `complete` is given the merged table before it is checked, and may add what neither of them states.
    """
    table = _read(expand_home(recipe), trust_code=trust_code) if recipe else {}
    sets = table.pop("data", [{}])
    if "path" in flags and len(sets) > 1:
        raise UnperturbError(f"the recipe has {len(sets)} data sets, so --data cannot tell which to replace")
    sets = [each | {name: flags[name] for name in flags.keys() & DataSettings.model_fields} for each in sets]
    if not all("path" in each for each in sets):
        raise UnperturbError("give the images to train on: --data PATH, or a path in each [[data]] of a recipe")
    if flags.keys() & {"minutes", "images"}:
        table = {name: value for name, value in table.items() if name not in ("minutes", "images")}
    elif "images" not in table:
        table.setdefault("minutes", _USUAL_MINUTES)
    table |= {name: value for name, value in flags.items() if name not in DataSettings.model_fields}
    table = complete(table | {"data": sets})
    try:
        return kind.model_validate(table | {"data": [DataSettings.model_validate(each) for each in table["data"]]})
    except pydantic.ValidationError as error:
        raise setting_error(error) from None


def _read(path: Path, *, trust_code: bool) -> dict[str, Any]:
    def resolved(spec: Any) -> Any:
        refuse_code([spec], trusted=trust_code)
        return beside(path, spec) if isinstance(spec, str) else spec

    with explained(f"read the recipe {path}"):
        table, _ = read_table(path, FORMAT_VERSION)
        sets = table.get("data", {})
        sets = [{"path": sets}] if isinstance(sets, str) else [sets] if isinstance(sets, dict) else sets
        if not isinstance(sets, list) or not sets or not all(isinstance(each, dict) for each in sets):
            raise UnperturbError("each data set is a [[data]] table with a path")
        for each in (table, *sets):
            each.update({name: resolved(each[name]) for name in each.keys() & {"path", "init", "teacher"}})
            for role in ("classifiers", "victims"):
                if isinstance(each.get(role), list):
                    each[role] = list(map(resolved, each[role]))
        return table | {"data": sets}
