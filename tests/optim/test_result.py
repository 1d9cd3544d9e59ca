import numpy as np

from stro.optim import Result, Status


def test_only_one_status_counts_as_success():
    successes = [status for status in Status if Result(np.zeros(1), 0.0, status, 1, 0.0).converged]
    assert successes == ["converged"]
