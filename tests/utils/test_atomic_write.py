import os
import stat
from pathlib import Path

import pytest

from mmfruit.utils.atomic_write import atomic_write, write_text


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_atomic_write_keeps_permissions(mode):
    path = Path("out.txt")
    path.write_text("old")
    path.chmod(mode)
    write_text(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


@pytest.mark.parametrize("target_exists", [True, False])
def test_atomic_write_writes_through_symbolic_link(target_exists):
    target_path = Path("storage/blob")
    if target_exists:
        write_text(target_path, "old")
    link_path = Path("plot.png")
    link_path.symlink_to(target_path)
    with atomic_write(link_path) as temporary_path:
        assert temporary_path.suffix == ".png"
        temporary_path.write_text("new")
    assert link_path.is_symlink()
    assert [path.read_text() for path in Path("storage").iterdir()] == ["new"]


def test_atomic_write_writes_into_named_pipe():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(Path("pipe"), "new")
        assert reader.read() == "new"
    assert Path("pipe").is_fifo()
