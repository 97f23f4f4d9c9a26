"""Loaded by `pyproject.toml` before the tests' other modules."""

import gc

import pytest

gc.disable()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries stay to the end, so the garbage collector need not walk them as they load."""
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
