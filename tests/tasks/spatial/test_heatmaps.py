import torch
from torch.nn import functional

from convolva.tasks.spatial.heatmaps import quality_focal


def test_the_quality_focal_loss_and_its_gradient_are_those_of_pytorchs_parts():
    logits = torch.tensor([-90, -20, -3, -0.1, 0, 0.1, 3, 20, 90], dtype=torch.float64).repeat(3, 1).requires_grad_()
    target = torch.tensor([[0], [0.3], [1]], dtype=torch.float64).expand_as(logits)
    entropy = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    ours, theirs = quality_focal(logits, target), (logits.sigmoid() - target).square() * entropy
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, 1 + target)[0] for one in (ours, theirs)))
