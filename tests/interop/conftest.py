import pytest

from tests.helpers import read_lines


@pytest.fixture(scope="session")
def text(corpus):
    return read_lines(corpus / "test.en"), read_lines(corpus / "test.de")


@pytest.fixture(scope="session")
def marian(training_text, tmp_path_factory):
    from tests.interop.test_interop import make_marian

    model = make_marian(folder := tmp_path_factory.mktemp("marian"), training_text, 150, steps=40)
    model.model.shared.weight.data[-1] = 0  # as in the published models
    model.save_pretrained(folder)
    return folder
