"""A write takes effect in full or not at all, and leaves nothing else behind."""

import pytest

from hvdclip.atomic import atomic_path, write_text


def test_a_file_is_replaced_or_kept(tmp_path):
    path = tmp_path / ("é" * 127)
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"


def test_a_folder_appears_only_if_it_is_still_wanted(tmp_path):
    def write(before_rename):
        with atomic_path(tmp_path / "folder", before_rename=before_rename) as temporary:
            temporary.mkdir()
            (temporary / "file").write_text("content")

    with pytest.raises(ZeroDivisionError):
        write(lambda: 1 / 0)
    assert not list(tmp_path.iterdir())
    write(lambda: None)
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["file", "folder"]
