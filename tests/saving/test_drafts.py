"""The drafts of files being written: a killed writer's is removed, and a live one's is not."""

import os
import signal

from poros_py.files import replacing


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    if (child := os.fork()) == 0:
        with replacing(tmp_path / "big.poros") as file:
            file.write(b"half")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(list(tmp_path.glob(".*.part"))) == 1
    (tmp_path / "download.part").write_bytes(b"the user's")
    with replacing(tmp_path / "other.poros") as file:
        file.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == ["download.part", "other.poros"]


def test_a_write_in_progress_is_left_alone(tmp_path):
    with replacing(tmp_path / "first") as first:
        first.write(b"1")
        first.flush()
        with replacing(tmp_path / "second") as second:
            second.write(b"2")
    assert [(tmp_path / name).read_bytes() for name in ("first", "second")] == [b"1", b"2"]
