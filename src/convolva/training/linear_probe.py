"""A linear probe: a dense layer on frozen features. The problem is convex, so it needs no learning rate or epochs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

Loss = Callable[[list[Tensor], Mapping[str, Tensor]], Tensor]
Advance = Callable[[int], None]

# The variance of a Gaussian prior on each weight, for features of variance 1. From the strongest pull to the weakest.
PRIORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
USUAL_PRIOR = 0.03

_BLOCK, _FEWEST_ROWS = 1 << 22, 1024  # outputs that are in memory at a time


@dataclass(frozen=True)
class Examples:
    features: Tensor
    targets: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | np.ndarray) -> Examples:
        return Examples(self.features[rows], {name: target[rows] for name, target in self.targets.items()})


@dataclass(frozen=True)
class Solution:
    prior: float
    coefficients: Tensor  # a row for each output: its weights, then its bias

    def outputs(self, features: Tensor) -> Tensor:
        # Unless the weights are contiguous, their gradient is computed transposed, which is eight times as slow.
        return nn.functional.linear(features, self.coefficients[:, :-1].contiguous(), self.coefficients[:, -1])


class LinearProbe:
    """`examples` are standardised in place, and their first `training` are the training split."""

    def __init__(self, examples: Examples, training: int, outputs: int, loss: Loss) -> None:
        self._loss, self._outputs, self._all = loss, outputs, examples
        self.train, self.val = examples[:training], examples[training:]
        variance, self._mean = torch.var_mean(self.train.features, 0, correction=0)
        # One scale for all: evening them out would lift nearly dead features to the level of telling ones.
        self._spread = variance.mean().sqrt().item() or 1.0
        examples.features.sub_(self._mean).div_(self._spread)
        self._centre = torch.zeros(outputs, len(self._mean) + 1)  # of the prior, and where each solution starts

    def centre_on(self, dense: nn.Linear, rows: np.ndarray) -> None:
        """Pull the marked outputs towards this layer's, and not towards zero, so that they keep what it knows."""
        weight, bias = dense.weight.detach(), dense.bias.detach()
        self._centre[rows] = torch.column_stack([weight * self._spread, bias + weight @ self._mean])[rows]

    @property
    def steps(self) -> int:
        """The most that `choose` tells its `advance` of."""
        return len(PRIORS)

    def features(self) -> np.ndarray:
        """Of all the examples, as the network gave them."""
        return (self._all.features * self._spread + self._mean).numpy()

    def choose(self, advance: Advance = lambda _: None) -> Solution:
        """Weaken the prior for as long as the validation loss falls."""
        best = Solution(USUAL_PRIOR, self._centre)
        if not len(self.val):
            return self._solve(self.train, best.prior, best)
        lowest = np.inf
        for prior in PRIORS:
            solution = self._solve(self.train, prior, best)
            loss = self.loss(solution, self.val)
            advance(1)
            if not loss < lowest:
                break
            best, lowest = solution, loss
        return best

    def refit(self, solution: Solution) -> Solution:
        """With the same prior, on the validation images too."""
        return self._solve(self._all, solution.prior, solution)

    def without(self, held: np.ndarray, solution: Solution) -> Solution:
        """With the same prior, on all the images but the marked ones. It starts anew, since `solution` knows those."""
        start = Solution(solution.prior, self._centre)
        return self._solve(self._all[~held], start.prior, start)

    def loss(self, solution: Solution, examples: Examples) -> float:
        blocks = self._blocks(examples)
        total = sum(len(one) * self._loss([solution.outputs(one.features)], one.targets).item() for one in blocks)
        return total / len(examples)

    def install(self, solution: Solution, dense: nn.Linear) -> None:
        """Write the solution into a layer that takes the features as the network gives them."""
        weight = solution.coefficients[:, :-1] / self._spread
        dense.load_state_dict({"weight": weight, "bias": solution.coefficients[:, -1] - weight @ self._mean})

    def _solve(self, examples: Examples, prior: float, start: Solution) -> Solution:
        def objective(coefficients: Tensor) -> tuple[float, Tensor]:
            return self._objective(Solution(prior, coefficients), examples)

        return Solution(prior, minimise(objective, start.coefficients, maxiter=300, ftol=1e-6))

    def _objective(self, solution: Solution, examples: Examples) -> tuple[float, Tensor]:
        """The loss with the prior's penalty, and its gradient."""
        leaf = Solution(solution.prior, solution.coefficients.detach().requires_grad_())
        with torch.enable_grad():
            total = (leaf.coefficients - self._centre)[:, :-1].square().sum() / (2 * leaf.prior * len(examples))
            total.backward()
            for block in self._blocks(examples):
                share = self._loss([leaf.outputs(block.features)], block.targets) * (len(block) / len(examples))
                share.backward()
                total = total.detach() + share.detach()
        assert leaf.coefficients.grad is not None
        return total.item(), leaf.coefficients.grad

    def _blocks(self, examples: Examples) -> Iterator[Examples]:
        rows = max(_BLOCK // self._outputs, _FEWEST_ROWS)
        return (examples[start : start + rows] for start in range(0, len(examples), rows))


def minimise(
    objective: Callable[[Tensor], tuple[float, Tensor]],
    start: Tensor,
    visit: Callable[[Tensor], None] | None = None,
    **options: float,
) -> Tensor:
    """By L-BFGS, given a value and its gradient. `visit` sees each step's result, and may raise StopIteration."""
    # SciPy's, because PyTorch's would import the whole of its compiler.
    from scipy.optimize import minimize

    def unpack(flat: np.ndarray) -> Tensor:
        return torch.from_numpy(flat).float().view_as(start)

    def flattened(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(unpack(flat))
        return value, gradient.double().numpy().ravel()

    def callback(flat: np.ndarray) -> None:
        if visit:
            visit(unpack(flat))

    flat = start.double().numpy().ravel()
    with _blas().limit(limits=1):  # its idle threads would spin against PyTorch's, and take eight times as long
        return unpack(minimize(flattened, flat, jac=True, method="L-BFGS-B", callback=callback, options=options).x)


@cache
def _blas() -> ThreadpoolController:
    """The linear-algebra libraries that are loaded, SciPy's among them."""
    return ThreadpoolController().select(user_api="blas")
