import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def test_data():
    """The folder of public test problems, which the project does not ship."""
    folder = os.environ.get("STRO_TEST_DATA")
    if not folder:
        pytest.skip("set STRO_TEST_DATA to a folder of public test problems")
    return Path(folder)
