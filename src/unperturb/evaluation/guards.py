"""What a guard takes from a run's data: class names for a CLIP, and clean images for `max_loss`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from unperturb._util.files import expand_home
from unperturb.data.classes import prompt_names, read_names
from unperturb.data.source import Source, readable
from unperturb.defences.guarded import MOST_CLEAN, images_needed, open_clean
from unperturb.defences.methods import Method
from unperturb.errors import warn
from unperturb.evaluation.folder import stored_methods
from unperturb.evaluation.options import DataOptions
from unperturb.evaluation.sample import Resize, draw_sample
from unperturb.identity import image_fingerprint, name_of
from unperturb.models.classifier import class_names
from unperturb.models.specs import needs_classes

_HELD_OUT = 500  # a loss of 3% is then met to within about a point


def with_class_names(method: Method, model: nn.Module, source: Source, config: DataOptions) -> Method:
    """They become a setting, which workers and `tune` pass on. A model's own names need not be."""
    guard = method.settings.get("guard")
    if not method.wraps_model or method.settings.get("classes") or not needs_classes(guard, method.trust_code):
        return method
    if config.classes:
        names = prompt_names(read_names(expand_home(config.classes)))
    else:
        names = None if prompt_names(class_names(model)) else prompt_names(source.class_names)
    return method.with_settings({"classes": names}) if names else method


class _Clean(Source):
    """Some of a data set's images, at the size at which the run defends them."""

    def __init__(self, source: Source, indices: Sequence[int], resize: Resize) -> None:
        self._source, self._resize = source, resize
        prints = {index: image_fingerprint(image) for index, image in readable(source, indices)}
        self._indices, self.fingerprints = list(prints), set(prints.values())
        self.ids = [source.ids[index] for index in prints]

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return map(self._resize, self._source.read([self._indices[index] for index in indices]))


class Bonuses:
    """The methods of a run that have a `max_loss`. A run folder keeps the bonuses that it began with.

    Args:
        begun_with: The indices of the run's first images. Those that it gains later change nothing here.
    """

    def __init__(
        self,
        methods: Mapping[str, Method],
        source: Source,
        begun_with: Sequence[int],
        resize: Resize,
        config: DataOptions,
        *,
        for_tuning: bool,
    ) -> None:
        self._methods, self._source, self._begun_with, self._resize = methods, source, begun_with, resize
        self._config, self._seed, self._for_tuning = config, int(config.seed), for_tuning
        self._asked = {
            name: each.settings
            for name, each in methods.items()
            if each.entry and "max_loss" in each.entry.own and each.settings.get("max_loss") is not None
        }
        self._clean = {name: self._images(settings) for name, settings in self._asked.items()}

    def _images(self, settings: Mapping[str, Any]) -> _Clean:
        if settings.get("clean") is not None:
            source = open_clean(settings["clean"])
            return _Clean(source, draw_sample(source, MOST_CLEAN, self._seed), self._resize)
        source, needed = self._source, images_needed(settings["max_loss"])
        count, among = max(_HELD_OUT, needed), None
        if self._for_tuning:  # half is left for the evaluation
            count = min(count, max(needed, len(self._begun_with), len(source) // 2))
        elif len(source) - len(self._begun_with) >= needed:
            among = set(range(len(source))).difference(self._begun_with)
        return _Clean(source, draw_sample(source, count, self._seed, among=among, from_end=True), self._resize)

    @cached_property
    def _stored(self) -> dict[str, Any]:
        methods = stored_methods(expand_home(self._config.out)) if self._config.out else {}
        return {name: entry["settings"].get("bonus") for name, entry in methods.items() if "max_loss" in entry}

    def to_build(self) -> dict[str, Method]:
        """Each with its stored bonus, or with the images that will set one."""
        methods = dict(self._methods)
        for name, settings in self._asked.items():
            if (bonus := self._stored.get(name)) is not None and settings.get("bonus") is None:
                methods[name] = self._with_bonus(name, bonus)
            else:
                methods[name] = replace(methods[name], settings={**settings, "clean": self._clean[name]})
        return methods

    def as_built(self, modules: Mapping[str, Any]) -> dict[str, Method]:
        """Each with its bonus in place of `max_loss`, so that it can be built again without any image."""
        return {**self._methods, **{name: self._with_bonus(name, modules[name].bonus) for name in self._asked}}

    def _with_bonus(self, name: str, bonus: float) -> Method:
        kept = {key: value for key, value in self._asked[name].items() if key not in ("max_loss", "clean")}
        return replace(self._methods[name], settings={**kept, "bonus": bonus})

    def describe(self, name: str) -> dict[str, Any]:
        """What set a method's bonus."""
        if (settings := self._asked.get(name)) is None:
            return {}
        clean = {} if settings.get("clean") is None else {"clean": name_of(settings["clean"])}
        return {"max_loss": settings["max_loss"], **clean}

    def fingerprints(self, name: str) -> set[str]:
        """Of the images that set a method's bonus."""
        return self._clean[name].fingerprints if name in self._clean else set()

    def warn_of_reported(self, fingerprints: Sequence[str]) -> None:
        for name, clean in self._clean.items():
            if (count := sum(each in clean.fingerprints for each in fingerprints)) and not self._for_tuning:
                warn(
                    f"{count} of the reported images also set the bonus of {name}, so they do not test its "
                    "max_loss: report fewer with --count, or name others with the setting clean"
                )
