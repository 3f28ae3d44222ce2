"""The PyTorch adapter of rankwatch. Importing this package does not import torch."""

from rankwatch import Adapter, Versions

VERSIONS = Versions((2, 8), (2, 16))
ADAPTER = Adapter("torch", "torch.distributed.distributed_c10d", (__name__,), VERSIONS, "rankwatch-torch")
