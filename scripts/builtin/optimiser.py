"""The training loop of both models: Muon for the hidden matrices, and Adam for the rest."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

REPORT_EVERY = 100


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum. torch's own computes in BF16, slow on most CPUs."""

    def __init__(self, matrices: list[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            x = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9)
            rows, columns = matrix.shape
            x = (x.T if rows > columns else x) / (x.norm() + 1e-12)
            # Newton-Schulz iterations, with the coefficients that Muon's authors published.
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(
                    x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
                )
            size = group["lr"] * max(1, rows / columns) ** 0.5
            matrix.mul_(1 - 0.03 * group["lr"]).sub_(x.T if rows > columns else x, alpha=size)


def train(
    weights: dict[str, Tensor],
    adam_rates: dict[str, float],
    steps: int,
    backward: Callable[[int, float], float],
    checkpoint: Path,
) -> None:
    """Goes on from `checkpoint` if it exists.

    A weight goes to Adam if its name contains a key of `adam_rates`. `backward` gets the step and
    the share of the full learning rate, leaves gradients, and returns the loss.
    """
    matrices, groups = [], []
    for name, weight in weights.items():
        rate = next((rate for part, rate in adam_rates.items() if part in name), None)
        if weight.requires_grad and rate:
            groups.append({"params": [weight], "lr": rate})
        elif weight.requires_grad:
            matrices.append(weight)
    optimisers = [Muon(matrices, 0.01), torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)]
    rates = [group["lr"] for optimiser in optimisers for group in optimiser.param_groups]

    done = 0
    if checkpoint.exists():
        done, saved, states = torch.load(checkpoint)
        for name, weight in weights.items():
            weight.data.copy_(saved[name])
        for optimiser, state in zip(optimisers, states, strict=True):
            optimiser.load_state_dict(state)

    losses, start = [], time.process_time()
    for step in range(done, steps):
        share = min(1, (step + 1) / 30, (1 - step / steps) / 0.7)
        all_groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        for group, rate in zip(all_groups, rates, strict=True):
            group["lr"] = rate * share
        losses.append(backward(step, share))
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        if (step + 1) % REPORT_EVERY == 0 or step + 1 == steps:
            loss, seconds = sum(losses) / len(losses), time.process_time() - start
            print(
                f"{checkpoint.stem} {step + 1}/{steps}: loss {loss:.3f}, {seconds:.0f} s",
                flush=True,
            )
            losses.clear()
            partial = checkpoint.with_suffix(".partial")
            torch.save((step + 1, weights, [o.state_dict() for o in optimisers]), partial)
            partial.replace(checkpoint)
