from watched import assert_documented

from rankwatch.testing import Conformance


class TestMpi(Conformance):
    backend = "mpi"
    launcher = ("mpiexec", "-n", "{ranks}")


def test_support_table_in_the_docs_is_current():
    assert_documented("mpi")
