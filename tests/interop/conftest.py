import pytest

from tests.helpers import read_lines


@pytest.fixture(scope="session")
def text(corpus):
    return read_lines(corpus / "test.en"), read_lines(corpus / "test.de")
