"""What an attack sees of a defence."""

from unperturb.attacks.attack import Attack
from unperturb.defences.base import Defence
from unperturb.purify.purifier import Purifier
from unperturb.runtime.modules import with_parts
from unperturb.runtime.precision import float_twin


def seen_by(defence: Defence, attack: Attack) -> Defence:
    """A gradient that rounding to int8 or a remover's limit hides is no defence, so attacks are given it."""
    view = defence.judged_under(attack.name) if attack.entry.tailored else _part_seen(defence, attack)
    if attack.view == "black box":
        return view
    return with_parts(float_twin(view), lambda part: part.unmasked() if isinstance(part, Purifier) else None)


def is_stand_in(defence: Defence, attack: Attack) -> bool:
    """Whether the attack sees a shortened defence, or the float twin of one whose wrong answers would be proof."""
    seen = _part_seen(defence, attack)
    is_twin = attack.view != "black box" and float_twin(seen) is not seen
    return view_of(defence, attack) == "surrogate" or (is_twin and not seen.random)


def _part_seen(defence: Defence, attack: Attack) -> Defence:
    match attack.view:
        case "transfer":
            return defence.bare()
        case "bpda":
            return defence.bpda()
        case "surrogate":
            return defence.surrogate(attack.surrogate_steps, own=attack.own_surrogate)
    return defence


def view_of(defence: Defence, attack: Attack) -> str:
    """With nothing to skip or shorten, an attack that follows gradients gets the defence's own."""
    if attack.view in ("transfer", "black box") or _part_seen(defence, attack) is not defence:
        return attack.view
    return defence.gradient
