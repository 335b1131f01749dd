"""`./dev vendor` must never count as passed what did not run."""

import pytest

from tests.vendor import jobs


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        ("7 passed, 2 too large", 0, {"passed": 7, "too large": 2}),
        ("seed 3: wrong\n2 of 9 failed", 1, {"passed": 7, "failed": 2}),
        ("65 passed, 1 FAILED", 1, {"passed": 65, "failed": 1}),
        ("1 failed, 8 passed in 61.20s (0:01:01)", 1, {"passed": 8, "failed": 1}),
        ("9 passed", 3, {"passed": 9, "failed": 1}),
        ("0 passed, 0 failed", 0, {"failed": 1}),
        ("", 0, {"failed": 1}),
    ],
)
def test_counts_come_from_the_last_line_and_the_status(output, status, expected):
    job = jobs.Job("sweep", ["-c", f"print({output!r}); exit({status})"], {})
    assert jobs.run_all([job, job]) == {"sweep": {x: 2 * n for x, n in expected.items()}}
