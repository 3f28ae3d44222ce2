from rankwatch.testing import Conformance


class TestMpi(Conformance):
    backend = "mpi"
    launcher = ("mpiexec", "-n", "{ranks}")
