"""A classifier made of an image encoder and the embeddings of its classes' prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from unperturb.identity import digest
from unperturb.models.architectures.classifier import Classifier, Preprocessing
from unperturb.runtime.precision import Frozen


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
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, preprocessing, labels, config=config)
        self.register_buffer("classes", classes)
        self.register_buffer("blank", blank)

    def fingerprint_weights(self) -> str:
        """Leaves out the embeddings, which vary by machine, if the config says what they were computed from."""
        if self._config is not None and isinstance(self.network, Frozen):
            return self.network.fingerprint_weights()
        return digest(self.state_dict().values())

    def embed(self, images: Tensor) -> Tensor:
        return functional.normalize(super().forward(images))

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.classes.to(embeddings).T

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.embed(images))
