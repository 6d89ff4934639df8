"""A few trials of the soak. `python -m tests.support.soak 0 100` runs a hundred."""

import sys

import pytest

from tests.support.hub_servers import HuggingFace
from tests.support.soak import Soak


@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
def test_a_disturbed_run_ends_with_the_weights_of_an_undisturbed_one(tmp_path, thorough):
    with HuggingFace() as hub:
        soak = Soak(tmp_path, hub)
        for seed in range(20) if thorough else (4, 18):  # these two share a layout
            soak.trial(seed)
    assert soak.faults.total() >= 2
