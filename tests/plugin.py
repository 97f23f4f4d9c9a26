"""Hooks that `pyproject.toml` loads ahead of `conftest.py`."""

import gc
from collections import Counter

import pytest

_QUICK_CASE_EVERY = 7
"""A prime, so that it seldom falls in step with a parameter's values."""

gc.disable()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries stay to the end, so the garbage collector need not walk them as they load."""
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick set has a sample of each test's cases, starting with the first."""
    seen = Counter()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if seen[test] % _QUICK_CASE_EVERY:
            item.add_marker(pytest.mark.slow)
        seen[test] += 1
