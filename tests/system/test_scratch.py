import fcntl
import os
from pathlib import Path

from sweeps.system.scratch import ScratchDirectory


def test_a_directory_deleted_before_it_is_locked_is_created_again_without_a_descriptor_leak(tmp_path, monkeypatch):
    flock, descriptors = fcntl.flock, []

    def delete_then_lock(descriptor, operation):
        if operation == fcntl.LOCK_SH:
            descriptors.append(descriptor)
            if len(descriptors) == 1:
                (tmp_path / "lsw-0123abcd").rmdir()
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", delete_then_lock)
    with ScratchDirectory("0123abcd", tmp_path) as scratch:
        assert scratch.path.is_dir() and len(descriptors) == 2
        directory_links = [link for link in Path("/proc/self/fd").iterdir() if "lsw-0123abcd" in os.path.realpath(link)]
        assert len(directory_links) == 1
    assert not scratch.path.exists()
