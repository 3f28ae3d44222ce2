from typing import ClassVar

import pytest
import torch
from watched import assert_documented

from rankwatch.testing import Conformance


class TestGloo(Conformance):
    backend = "torch"
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestNccl(Conformance):
    backend = "torch"
    device = "cuda"
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    # The ranks share the first GPU. NCCL refuses two ranks of one host on one GPU, so each passes for a host.
    launcher = (
        *("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "{ranks}", "--no-python"),
        *("sh", "-c", 'NCCL_HOSTID=rank-$RANK exec "$@"', "sh"),
    )


def test_support_table_in_the_docs_is_current():
    assert_documented("torch")
