"""The commands on damaged files. tests/support/fuzz_commands.py runs longer campaigns."""

import subprocess
import sys

import fuzz_commands
import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("kind", fuzz_commands.CASES)
def test_a_result_or_a_message_within_caps_on_time_and_memory(kind):
    pytest.importorskip("av")
    printed = subprocess.check_output(
        [sys.executable, fuzz_commands.__file__, kind, "50"], text=True, timeout=600
    )
    read, refused = map(int, printed.split())
    assert min(read, refused) >= 5
