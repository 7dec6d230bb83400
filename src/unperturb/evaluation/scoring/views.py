"""What an attack sees of a defence."""

from unperturb.attacks.attack import Attack
from unperturb.defences.base import Defence


def seen_by(defence: Defence, attack: Attack) -> Defence:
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
    if attack.view in ("transfer", "black box") or seen_by(defence, attack) is not defence:
        return attack.view
    return defence.gradient
