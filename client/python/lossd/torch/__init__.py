"""The losses, as PyTorch modules and functions."""

from lossd.torch import chunked_functional as chunked_functional
from lossd.torch import functional as functional
from lossd.torch._step import Adapted
from lossd.torch.background import Pending, submit
from lossd.torch.cross_entropy import (
    CrossEntropyLoss,
    CrossEntropyOutput,
    FusedCETVDLoss,
    FusedLinearCrossEntropyLoss,
)
from lossd.torch.distillation import (
    FusedLinearCosineSimilarityLoss,
    FusedLinearJSD,
    FusedLinearJSDLoss,
    FusedLinearKLDivLoss,
    FusedLinearTopKDistillationLoss,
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
from lossd.torch.score_centering import FusedLinearScoreCenteringLoss, ISCorrection
from lossd.torch.tracing import Report, Trace, execution

__all__ = [
    "JSD",
    "Adapted",
    "CrossEntropyLoss",
    "CrossEntropyOutput",
    "Divergence",
    "FusedCETVDLoss",
    "FusedLinearCPOLoss",
    "FusedLinearCosineSimilarityLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearDPOLoss",
    "FusedLinearGRPOLoss",
    "FusedLinearJSD",
    "FusedLinearJSDLoss",
    "FusedLinearKLDivLoss",
    "FusedLinearKTOLoss",
    "FusedLinearORPOLoss",
    "FusedLinearScoreCenteringLoss",
    "FusedLinearSimPOLoss",
    "FusedLinearTopKDistillationLoss",
    "ISCorrection",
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
