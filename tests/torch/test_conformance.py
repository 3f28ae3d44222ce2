from typing import ClassVar

import pytest
import torch
from device import SHARED_GPU
from watched import assert_documented, torchrun_as_hosts

from rankwatch.testing import Conformance


class TestGloo(Conformance):
    backend = "torch"
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestNccl(Conformance):
    backend = "torch"
    device = "cuda"
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo", **SHARED_GPU}
    launcher = torchrun_as_hosts("{ranks}")  # the ranks share the first GPU


def test_support_table_in_the_docs_is_current():
    assert_documented("torch")
