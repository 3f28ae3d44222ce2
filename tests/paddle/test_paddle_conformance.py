import sys
from typing import ClassVar

import pytest
from paddles import NO_GPU, ON_GLOO, ON_NCCL
from watched import SUPPORT, assert_documented

from rankwatch.testing import Conformance


class TestGloo(Conformance):
    backend = "paddle"
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo", **ON_GLOO}


class TestStandIn(Conformance):
    backend = "paddle"
    device = "cuda"
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo", "GPU": "standin"}
    launcher = (sys.executable, str(SUPPORT / "paddle_forks.py"), "{ranks}")


@pytest.mark.gpu
@NO_GPU
class TestNccl(TestStandIn):
    environment: ClassVar = {"GLOO_SOCKET_IFNAME": "lo", **ON_NCCL}


def test_support_table_in_the_docs_is_current():
    assert_documented("paddle")
