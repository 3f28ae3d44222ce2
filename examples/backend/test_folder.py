from rankwatch.testing import Conformance


class TestFolder(Conformance):
    backend = "folder"
