"""A sweep notices a change to any file that its jobs read."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from llm.sweeping.input_digests import InputDigests, _data_files


def test_a_folder_of_documents_counts_every_page(tmp_path):
    pages = [tmp_path / "README.md", tmp_path / "a/b/c/page.md"]
    for page in pages:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text("Text.")
    (tmp_path / "sweep.json").write_text('{"variants": {}}')
    assert list(_data_files("dataset_name_or_path", tmp_path)) == pages


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs tmpfs")
def test_a_change_through_a_memory_map_is_noticed_on_tmpfs(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (file := Path(folder, "tokens.bin")).write_bytes(bytes(8))
        digests = InputDigests(tmp_path, [])
        before = digests._digest(file)["sha256"]
        np.memmap(file, "u1", "r+")[0] ^= 1
        assert digests._digest(file)["sha256"] != before
