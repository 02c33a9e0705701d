"""What a preference run reports about its pairs."""

from torch import Tensor

from utils.train.interfaces import Mean

_ROUNDING = 1e-6  # relative: a margin this small is float32's noise, and counts as a tie on every layout


def reward_metrics(logp: Tensor, ref_logp: Tensor, beta: float) -> dict[str, Mean]:
    """`logp` and `ref_logp` are (pairs, 2): rejected, chosen. A tie counts as wrong."""
    rejected, chosen = (beta * (logp.detach() - ref_logp)).unbind(dim=1)
    is_right = chosen - rejected > _ROUNDING * beta * ref_logp.abs().sum(dim=1)
    values = {
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": is_right,
    }
    return {name: Mean(value.sum(), len(value)) for name, value in values.items()}
