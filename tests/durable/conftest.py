import pytest

from taktio.durable import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        yield store


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path)
