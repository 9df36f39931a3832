"""The losses, as PyTorch modules and functions."""

from lossd.torch._step import Adapted
from lossd.torch.background import Pending, submit
from lossd.torch.cross_entropy import (
    CrossEntropyLoss,
    CrossEntropyOutput,
    FusedLinearCrossEntropyLoss,
)
from lossd.torch.distillation import (
    FusedLinearCosineSimilarityLoss,
    FusedLinearJSD,
    FusedLinearJSDLoss,
)
from lossd.torch.divergences import JSD, KLDIVLoss, TVDLoss
from lossd.torch.grpo import FusedLinearGRPOLoss
from lossd.torch.per_token import Divergence, Logprobs, divergence, logprobs
from lossd.torch.preference import (
    FusedLinearCPOLoss,
    FusedLinearDPOLoss,
    FusedLinearKTOLoss,
    FusedLinearORPOLoss,
    FusedLinearSimPOLoss,
)
from lossd.torch.sampling import Sampling, backward_mode, last_sampling
from lossd.torch.tracing import Report, Trace, execution

__all__ = [
    "JSD",
    "Adapted",
    "CrossEntropyLoss",
    "CrossEntropyOutput",
    "Divergence",
    "FusedLinearCPOLoss",
    "FusedLinearCosineSimilarityLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearDPOLoss",
    "FusedLinearGRPOLoss",
    "FusedLinearJSD",
    "FusedLinearJSDLoss",
    "FusedLinearKTOLoss",
    "FusedLinearORPOLoss",
    "FusedLinearSimPOLoss",
    "KLDIVLoss",
    "Logprobs",
    "Pending",
    "Report",
    "Sampling",
    "TVDLoss",
    "Trace",
    "backward_mode",
    "divergence",
    "execution",
    "last_sampling",
    "logprobs",
    "submit",
]
