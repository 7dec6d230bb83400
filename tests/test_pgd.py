import torch

from unperturb import Key
from unperturb.attacks.pgd import pgd


def test_pgd_reaches_a_linear_models_optimum():
    model, images, labels = torch.nn.Linear(48, 2), torch.rand(4, 3, 4, 4), torch.tensor([0, 1, 1, 0])
    uphill = (model.weight[1 - labels] - model.weight[labels]).sign().reshape(images.shape)
    attacked = pgd(lambda x: model(x.flatten(1)), images, labels, eps=0.1, steps=10, key=Key(0))
    torch.testing.assert_close(attacked, (images + 0.1 * uphill).clamp(0, 1))
