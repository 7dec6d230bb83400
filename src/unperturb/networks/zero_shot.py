"""A classifier made of an image encoder and the embeddings of its classes' prompts."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from unperturb.networks.classifier import Classifier, Preprocessing


class ZeroShotClassifier(Classifier):
    """`classes` has each class's unit embedding times CLIP's scale; `blank` is that of prompts with no class."""

    classes: Tensor
    blank: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        preprocessing: Preprocessing,
        labels: Sequence[str],
        classes: Tensor,
        blank: Tensor,
    ) -> None:
        super().__init__(encoder, preprocessing, labels)
        self.register_buffer("classes", classes)
        self.register_buffer("blank", blank)

    def embed(self, images: Tensor) -> Tensor:
        return functional.normalize(super().forward(images))

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.classes.to(embeddings).T

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.embed(images))
