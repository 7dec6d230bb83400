"""A classifier behind a purifier."""

from torch import Tensor, nn

from unperturb.keys import Key


class Defended(nn.Module):
    """Images in [0, 1] to logits, through the purifier. Differentiable, so attacks can see the defence."""

    def __init__(self, purifier: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.purifier = purifier
        self.classifier = classifier
        self.training = getattr(classifier, "training", False)

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        return self.classifier(self.purifier(images) if key is None else self.purifier(images, key=key))
