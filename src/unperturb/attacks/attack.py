"""An attack from its name and settings."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch
from torch import Tensor

from unperturb._util.choices import choice_name, names_code, parse_choice
from unperturb._util.tensors import through_jpeg
from unperturb.attacks.queries import LabelAttack
from unperturb.attacks.registry import ATTACKS, CLEAN, RESERVED, USERS, AttackChoice, AttackEntry, Preset, View
from unperturb.attacks.target import Algorithm, Passes, Target, Targeted
from unperturb.attacks.threat import Threat
from unperturb.attacks.users_attack import UsersAttack, opened
from unperturb.errors import UnperturbError, explained
from unperturb.keys import Key
from unperturb.tasks.base import Task
from unperturb.tasks.generate import Generate
from unperturb.tasks.labels import Labels

Aim = str | int  # "random", the index of a class, or a text
_MOST_RESTARTS = 1000
_USERS_VIEWS = [view for view in get_args(View) if view != "informed"]


@dataclass(frozen=True)
class Attack:
    """An optimiser, and the view of the defence that it works on.

    Attributes:
        restarts: How many times it runs, each with other noise. Each image keeps its most harmful result.
        target: What to aim for, if any wrong answer will not do: "random", a class's index, or a text. The
            AutoAttacks, a camera's changes and the attacks that are made for one defence take none.
        surrogate_steps: For a surrogate, the most steps in each round of the shortened defence.
        own_surrogate: For a surrogate, whether to take the one that a method prescribes instead, as `reap` does.
        jpeg: The quality at which its images are saved before they are judged, if they are.
        word: What the user called it, which unlike its row's name does not depend on the other attacks.
    """

    name: str
    view: View
    algorithm: Algorithm
    surrogate_steps: int = 2
    own_surrogate: bool = True
    restarts: int = 1
    target: Aim | None = None
    jpeg: int | None = None
    word: str = field(default="", compare=False)

    @property
    def entry(self) -> AttackEntry:
        return USERS if self.is_users else ATTACKS[self.name]

    @property
    def is_users(self) -> bool:
        return isinstance(self.algorithm, UsersAttack)

    @property
    def settings(self) -> dict[str, Any]:
        """`restarts`, `target` and `jpeg` appear only if they are used, since stored runs are known by these."""
        algorithm: Any = self.algorithm
        own = algorithm.settings | {"view": self.view} if self.is_users else dataclasses.asdict(algorithm)
        surrogate = {"surrogate_steps": self.surrogate_steps, "own_surrogate": self.own_surrogate}
        own |= surrogate if self.view == "surrogate" else {}
        own |= {"restarts": self.restarts} if self.restarts > 1 else {}
        return own | {name: value for name in ("target", "jpeg") if (value := getattr(self, name)) is not None}

    @property
    def attacker(self) -> str:
        return self.entry.attacker(self.view)

    def delivered(self, x: Tensor) -> Tensor:
        """Its images as the model receives them. A JPEG may leave the budget, as it does for a real attacker."""
        return x if self.jpeg is None else through_jpeg(x, self.jpeg)

    @property
    def own_threat(self) -> Threat | None:
        """Its budget, if that is not the run's."""
        return getattr(self.algorithm, "own_threat", None)

    @property
    def without_noise(self) -> "Attack":
        """What it comes to on a model without noise, where more draws and repeated queries change nothing."""
        algorithm: Any = self.algorithm
        once = {name: 1 for name in ("eot", "repeats") if hasattr(algorithm, name)}
        return replace(self, algorithm=replace(algorithm, **once))

    def passes(self, random: bool) -> Passes:
        """The most that one image can cost."""
        forward, backward = self.algorithm.passes(random)
        comparing = 2 * (self.restarts - 1) * (self._eot if random else 1)
        return Passes(self.restarts * forward + comparing + (self.target is not None), self.restarts * backward)

    def obstacle(self, task: Task, *, differentiable: bool) -> str | None:
        """Why it does not apply to such a model, if it does not. A target that it can never reach is an error."""
        is_text = isinstance(task, Generate) and self.target not in (None, "random")
        if isinstance(task, Generate) and is_text:
            task.model.encoded(str(self.target))
        elif isinstance(self.target, str) and self.target != "random":
            raise UnperturbError(f"target must be random or the index of a class here, not {self.target!r}")
        if (self.entry.needs_classes or self.target is not None) and not (task.has_classes or is_text):
            subject = self.name if self.target is None else f"{self.name} with a target"
            return f"{subject} needs one class an image, so it does not apply to the task {task.name}"
        asks_no_scores = isinstance(self.algorithm, LabelAttack) or self.entry.on_other_model or self.entry.honest
        if isinstance(task, Labels) and not asks_no_scores:
            return f"{self.name} needs the model's scores, and it returns only labels: use rays or hop-skip-jump"
        if self.entry.needs_gradient and not (differentiable or self.entry.on_other_model):
            return f"{self.name} needs the model's gradient, which this model does not give"
        return None

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        """The attacked images. No optimiser is trusted, so its result is checked and projected here."""
        target, threat = self._aimed(target, images, key), self.own_threat or threat
        x = self._once(target, images, threat, key)
        for restart in range(1, self.restarts):
            if len(target.open_rows()):
                own = key.fold("restart").fold(restart)
                other = self._once(replace(target, trace=[]), images, threat, own)  # the curve is the first run's
                x = target.more_harmful(x, other, own.fold("choice"), self._eot)
                x = target.stopping.in_place_of(x) if target.stopping else x
        return x

    def _once(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        x = self.algorithm(target, images, threat, key).detach()
        if not x.isfinite().all():
            raise UnperturbError("the attack gave NaN or infinity")
        return threat.project(target.stopping.in_place_of(x) if target.stopping else x, images)

    @torch.no_grad()
    def _aimed(self, target: Target, images: Tensor, key: Key) -> Target:
        if self.target is None:
            return target
        if isinstance(target.task, Generate):
            tokens = target.task.model.encoded(str(self.target))
            target.notes["target"] = tokens.to(target.reference).repeat(len(images), 1)
        else:
            classes = target.task.logits(target.model(images[:1], key.with_ids(None))).shape[1]
            # Not this attack's own key, so that all of a run's attacks aim an image at the same class.
            shared = Key(key.seed, key.ids, ["target"], generator=key.generator)
            target.notes["target"] = target_classes(self.target, target.reference, classes, shared)
        return replace(target, task=Targeted(target.task), reference=target.notes["target"])

    @property
    def _eot(self) -> int:
        return getattr(self.algorithm, "eot", 8)


def make_attack(choice: AttackChoice, settings: Mapping[str, Any] = {}, shared: Mapping[str, Any] = {}) -> Attack:
    """The attack of a name, of a word such as "square,steps=100", or of the user's function.

    The word's settings replace `settings`, and those the `shared` ones, which are for any attack that has them.
    """
    if not (callable(choice) or isinstance(choice, str)):
        raise UnperturbError(f"there is no attack {choice!r}: use {ATTACKS.names()}")
    source, own = (choice, {}) if callable(choice) else parse_choice(choice)
    name, own = attack_name(choice), {**settings, **own}
    restarts, target = own.pop("restarts", shared.get("restarts", 1)), own.pop("target", None)
    if type(restarts) is not int or not 1 <= restarts <= _MOST_RESTARTS:
        raise UnperturbError(f"restarts must be a whole number from 1 to {_MOST_RESTARTS:,}, not {restarts!r}")
    if not isinstance(target, str | None) and (type(target) is not int or target < 0):
        raise UnperturbError(
            f"target must be random or the index of a class, or else a text in double quotes, not {target!r}"
        )
    if (jpeg := own.pop("jpeg", None)) is not None and (type(jpeg) is not int or not 1 <= jpeg <= 100):
        raise UnperturbError(f"jpeg must be a quality from 1 to 100, not {jpeg!r}")
    attack = _users(name, source, own) if callable(choice) or names_code(choice) else _built_in(name, own, shared)
    if target is not None and (
        attack.entry.needs_classes or attack.entry.tailored or attack.entry.honest or attack.is_users
    ):
        raise UnperturbError(f"{name} takes no target")
    return replace(attack, restarts=1 if attack.entry.honest else restarts, target=target, jpeg=jpeg)


def _built_in(name: str, own: Mapping[str, Any], shared: Mapping[str, Any]) -> Attack:
    entry = ATTACKS.find(name)
    usual = Attack(name, entry.view, entry.load()(**entry.settings))
    if unknown := sorted(own.keys() - usual.settings.keys()):
        raise UnperturbError(
            f"{name} has no setting {unknown[0]!r}; it has {', '.join(usual.settings)}, restarts, jpeg"
        )
    chosen = {setting: value for setting, value in shared.items() if setting in usual.settings} | dict(own)
    surrogate_steps = chosen.pop("surrogate_steps", usual.surrogate_steps)
    if not isinstance(own_surrogate := chosen.pop("own_surrogate", True), bool):
        raise UnperturbError(f"own_surrogate must be true or false, not {own_surrogate!r}")
    if not isinstance(surrogate_steps, int) or surrogate_steps < 1:
        raise UnperturbError(f"surrogate_steps must be a whole number from 1 up, not {surrogate_steps!r}")
    algorithm: Any = usual.algorithm
    return Attack(name, entry.view, replace(algorithm, **chosen), surrogate_steps, own_surrogate)


def _users(name: str, function: AttackChoice, options: dict[str, Any]) -> Attack:
    with explained(f"use the attack {name}"), opened(function) as loaded:
        if (view := options.pop("view", getattr(loaded, "view", USERS.view))) not in _USERS_VIEWS:
            raise UnperturbError(f"view must be one of {', '.join(_USERS_VIEWS)}, not {view!r}")
        return Attack(name, view, UsersAttack.checked(function, options))


def attack_name(choice: AttackChoice) -> str:
    if callable(choice):
        function = getattr(choice, "func", choice)  # of a partial
        return getattr(function, "__name__", type(function).__name__)
    return choice_name(choice) if names_code(choice) else choice_name(choice).lower()


def choose_attacks(
    choices: Sequence[AttackChoice] | Mapping[str, AttackChoice], preset: Preset, shared: Mapping[str, int | None]
) -> dict[str, Attack]:
    """The attacks by the names of their rows. A choice's settings replace `shared`, and those the preset's."""
    given = {setting: value for setting, value in shared.items() if value is not None}
    words = choices if isinstance(choices, Mapping) else _by_word(choices)
    uses = Counter(map(attack_name, words.values()))
    attacks: dict[str, Attack] = {}
    for word, choice in words.items():
        name = attack_name(choice)
        attack = make_attack(choice, shared={**preset.attacks.get(word, preset.attacks.get(name, {})), **given})
        attack = _told_apart(attack, word, attacks.values())
        attacks[word if isinstance(choices, Mapping) or uses[name] > 1 else name] = replace(attack, word=word)
    return attacks


def _told_apart(attack: Attack, word: str, others: Iterable[Attack]) -> Attack:
    """No digest sees all that code depends on, so two of the user's rows never share a result by it."""
    if isinstance(own := attack.algorithm, UsersAttack) and any(other.algorithm == own for other in others):
        return replace(attack, algorithm=replace(own, code=f"{own.code} {word}"))
    return attack


def _by_word(choices: Sequence[AttackChoice]) -> dict[str, AttackChoice]:
    words: dict[str, AttackChoice] = {}
    for choice in (each for each in choices if each != CLEAN):
        word = attack_name(choice) if callable(choice) else choice
        if words.setdefault(word, choice) != choice or word in RESERVED:
            raise UnperturbError(f"two rows would be called {word}: name each, as in attacks={{'mine': function}}")
    return words


def target_classes(aim: Aim, reference: Tensor, classes: int, key: Key) -> Tensor:
    """The class `aim` for every image or, for "random", any but its right one with equal chance."""
    if isinstance(aim, int):
        if aim >= classes:
            raise UnperturbError(f"target is {aim}, and the model's classes run from 0 to {classes - 1}")
        return torch.full_like(reference, aim)
    uniform = torch.special.ndtr(key.normal(torch.empty(len(reference), 1))[:, 0])
    offsets = 1 + (uniform * (classes - 1)).long().clamp_max(classes - 2)
    return (reference + offsets.to(reference)) % classes
