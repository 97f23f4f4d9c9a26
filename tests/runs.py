"""Small labelled sets, and the commands as a user calls them."""

import io
import json
import re
import shlex
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.cli.main import main
from memfit.cli.schema import of_stage
from memfit.task.base import task_of
from tests import hydra_shortcuts
from tests.forks import process_context

hydra_shortcuts.install()

REPOSITORY = Path(__file__).resolve().parents[1]
TINY = ("model.width=4", "model.depth=2", "data.crop=16", "train.batch_size=4", "device=cpu")


@dataclass
class Result:
    code: int
    text: str

    def refused(self, *words):
        assert self.code != 0, self.text
        assert "Traceback" not in self.text
        for word in words:
            assert str(word) in self.text
        return self

    def succeeded(self):
        assert self.code == 0, self.text
        return self


def memfit(*arguments):
    text = io.StringIO()
    with redirect_stdout(text), redirect_stderr(text):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return Result(code, text.getvalue())


def during(patch, owner, method, call, action):
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def wrapped(*args, **kwargs):
        if next(calls) == call:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, method, wrapped)


def _run_until(at, arguments):
    during(pytest.MonkeyPatch(), *at, partial(time.sleep, 600))
    sys.exit(main(arguments))


@contextmanager
def killed_afterwards(*arguments, waits_at):
    """The command in a process of its own, which gets no further than a method's nth call."""
    process = process_context(__name__).Process(target=_run_until, args=(waits_at, arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def train(root, run_dir, *overrides):
    place = f"data.root={root}", f"run_dir={run_dir}"
    return memfit("train", "conf=seg_folder", *place, *TINY, "train.steps=2", *overrides)


def check(root, *overrides, conf="seg_folder"):
    """What `check.json` holds."""
    result = memfit("check", f"conf={conf}", f"data.root={root}", "run_dir=checked", *overrides)
    report = read_json("checked/check.json")
    assert bool(result.code) == bool(report["errors"]), result.text
    return report


def config(*overrides, conf="seg_folder"):
    return validated(*composed_from(conf, overrides))


def task_for(*overrides, conf="seg_folder", stage=""):
    return task_of(of_stage(config(*overrides, conf=conf), stage))


def workload_of(task):
    """It is built without data."""
    return task.build(task.assumed_metadata()[0]).workload


def read_json(path):
    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}")

    return json.loads(Path(path).read_text(), parse_constant=refuse)


def weights(run_dir, name="last.pt"):
    return torch.load(Path(run_dir) / name, weights_only=True)["model"]


def save(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def scene(number, size=(24, 32), classes=3):
    """An image whose brightness gives its mask away."""
    rng = np.random.default_rng(number)
    cells = rng.integers(classes, size=(size[0] // 4 + 1, size[1] // 4 + 1))
    mask = cells.repeat(4, 0).repeat(4, 1)[: size[0], : size[1]].astype(np.uint8)
    image = mask[..., None] * (200 // classes) + rng.integers(40, size=(*size, 3))
    return image.astype(np.uint8), mask


def make_set(
    root="data", train=6, val=2, image="images/{s}/{n}.png", mask="masks/{s}/{n}.png", **how
):
    root = Path(root).absolute()
    for number in range(train + val):
        names = dict(s="train" if number < train else "val", n=number)
        for pattern, pixels in zip((image, mask), scene(number, **how), strict=True):
            save(root / pattern.format(**names), pixels)
    return root


def class_pixels(count=8, classes=3):
    return np.bincount(np.ravel([scene(n, classes=classes)[1] for n in range(count)])).tolist()


def pasted(text, key):
    """The last override of that key in a message, as a shell would pass it on."""
    words = re.findall(rf"'{re.escape(key)}=[^']*'|(?<![\w.']){re.escape(key)}=[^\s,?]+", text)
    assert words, text
    return shlex.split(words[-1].removesuffix("."))[0]
