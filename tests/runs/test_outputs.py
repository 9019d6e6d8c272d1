"""An output that cannot be written is refused before any work."""

import errno
import os
import tempfile
from pathlib import Path

import pytest
from helpers import error_of

from linf_plugins import UsageError
from linf_plugins.runs import check_new_folder, output_file


@pytest.fixture
def read_only_folder(monkeypatch):
    """A folder that refuses new files. Permissions would not stop the root user."""
    folder = Path("locked")
    folder.mkdir()
    create = tempfile.NamedTemporaryFile

    def refuse(*args, dir=None, **kwargs):
        if dir and Path(dir).resolve() == folder.resolve():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return create(*args, dir=dir, **kwargs)

    monkeypatch.setattr(tempfile, "NamedTemporaryFile", refuse)


@pytest.mark.parametrize(
    "command",
    [
        "eval no_such_model --json locked/out.json",
        "ensemble no_such_model no_such_model --output locked/new/both",
        "train --output locked/runs",
    ],
)
def test_an_unwritable_output_is_refused_first(command, read_only_folder, capsys):
    assert "Read-only file system" in error_of(capsys, command)


def test_a_name_that_is_too_long_for_an_atomic_write_is_refused():
    with pytest.raises(UsageError, match="cannot write"):
        output_file("x" * 245 + ".json")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_special_file_is_never_replaced():
    os.mkfifo("pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        output_file("pipe")


def test_a_folder_below_a_file_is_refused():
    Path("file").touch()
    with pytest.raises(UsageError, match="file exists, and is not a folder"):
        check_new_folder(Path("file/model"))


def test_the_checks_leave_nothing_behind():
    output_file("out.json")
    check_new_folder(Path("new/model"))
    assert not list(Path().iterdir())
