import functools

import pytest

from bnb_core.cli.main import main


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a small model with its tokenizer. Tests must not change it."""
    pytest.importorskip("transformers", minversion="5.17")
    from cli import subjects

    return functools.cache(lambda kind: subjects.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def text(tmp_path):
    from cli import subjects

    (path := tmp_path / "text.txt").write_text("".join(f"{line}\n" for line in subjects.lines()), "utf-8")
    return path


@pytest.fixture
def command(capfd):
    """Runs the command line. Gives its status, and what it printed to each stream."""

    def run(*arguments):
        capfd.readouterr()
        return main([str(each) for each in arguments]), *capfd.readouterr()

    return run
