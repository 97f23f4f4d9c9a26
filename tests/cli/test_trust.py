"""A run that was made elsewhere runs no code unless it is trusted."""

import json
import pickle
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from memfit.data.cache import cache_folder
from tests.own_code import NET
from tests.runs import check, make_set, memfit, train

pytestmark = pytest.mark.slow
COMMANDS = ["eval"], ["predict", "input=data/images"], ["train", "resume=true", "train.steps=3"]


def train_own():
    keys = f"data.root={make_set()}", "train.steps=2", "train.batch_size=2", "run_dir=run"
    memfit("train", "conf=seg_folder", *NET, *keys).succeeded()


def change(edit):
    for file in Path("run").glob("*.pt"):
        edit(checkpoint := torch.load(file))
        torch.save(checkpoint, file)


def test_ones_own_run_works_anywhere_and_anothers_once_it_is_trusted(monkeypatch):
    train_own()
    memfit("eval", f"run_dir={shutil.copytree('run', 'moved')}").succeeded()
    monkeypatch.setenv("XDG_STATE_HOME", "another user")
    for command in COMMANDS:
        memfit(*command, "run_dir=run").refused("model._target_=", "trust=true")
        memfit(*command, "run_dir=run", "trust=true").succeeded()


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: c["config"]["loss"].update(_target_="os.mkdir", args={"path": "marker"}),
        lambda c: c["config"]["model"].update(args={"trust_remote_code": True}),
        lambda c: c["config"].update(about="${oc.env:HOME}"),
    ],
)
def test_nothing_that_a_checkpoint_names_is_run(edit):
    train(make_set(), "run").succeeded()
    change(lambda checkpoint: (edit(checkpoint), checkpoint.update(made_here=True)))
    for command in (*COMMANDS, ["export"]):
        memfit(*command, "run_dir=run").refused("trust=true")
    assert not Path("marker").exists()


def test_a_stored_output_or_trust_is_ignored():
    train(make_set(), "run").succeeded()
    change(lambda checkpoint: checkpoint["config"].update(output="elsewhere.json", trust=True))
    memfit("eval", "run_dir=run").succeeded()
    assert Path("run/eval.json").exists()
    assert not Path("elsewhere.json").exists()


def test_a_run_of_format_1_is_ones_own_where_it_was_made(monkeypatch):
    train_own()
    shutil.rmtree(".state")
    change(lambda checkpoint: checkpoint.update(format=1))
    assert json.loads(Path("run/summary.json").read_text())["run_dir"] == str(Path.cwd() / "run")
    memfit("eval", "run_dir=run").succeeded()
    memfit("eval", f"run_dir={shutil.copytree('run', 'moved')}").refused("trust=true")
    monkeypatch.setattr(socket, "gethostname", lambda: "another machine")
    memfit("eval", "run_dir=run").refused("trust=true")


class _Marking:
    def __reduce__(self):
        return Path.touch, (Path("marker").absolute(),)


def test_a_cache_from_elsewhere_is_not_unpickled():
    expected = check(root := make_set())
    (file,) = cache_folder().glob("masks-*.sqlite")
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        changed = database.execute("UPDATE cache SET content = ?", [pickle.dumps(_Marking())])
        assert changed.rowcount == 8
    assert check(root) == expected
    assert not Path("marker").exists()
