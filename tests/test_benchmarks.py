"""What the benchmarks build from memfit's internals, which change under them."""

import pytest

from benchmarks.data import write_cityscapes
from memfit.cli.api import composed_from
from memfit.cli.checking import validated


@pytest.mark.slow
def test_the_generated_cityscapes_files_pass_the_check(tmp_path):
    write_cityscapes(tmp_path, 3, distinct=2)
    checked = (
        validated(*composed_from("seg_cityscapes", [f"data.root={tmp_path}"])).recipe().check()
    )
    assert not checked.errors
    assert (checked.count("train"), checked.count("val")) == (2, 1)
