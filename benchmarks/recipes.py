"""The measured peak of whole commands, for recipes that are too large for a small card."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import commands
from benchmarks.data import write_cityscapes


def _run(command: str, folder: Path, *overrides: str) -> dict:
    commands.memfit(command, f"run_dir={folder}", *overrides)
    return json.loads(
        (folder / ("summary.json" if command == "train" else "eval.json")).read_text()
    )


def _row(name: str, summary: dict, plain: float, remark: str = "") -> None:
    budget, peak = summary["plan"]["budget_bytes"], summary["peak_bytes"]
    print(
        f"| {name} | {budget / 1e6:,.0f} | {peak / 1e6:,.0f} | {plain / 1e6:,.0f} | {remark} |",
        flush=True,
    )


def cityscapes_step(folder: Path, data: Path) -> None:
    recipe = "conf=seg_cityscapes", "data.generated=true", "train.steps=1", "memory.offload=false"
    summary = _run("train", folder, *recipe, "memory.budget=4GB")
    _row(
        "seg_cityscapes, one step",
        summary,
        summary["plan"]["plain_peak_bytes"],
        "plain is predicted",
    )


def cityscapes_validation(folder: Path, data: Path) -> None:
    write_cityscapes(folder / "data", 20)
    recipe = "conf=seg_cityscapes", f"data.root={folder / 'data'}", "data.crop=128"
    recipe += "train.batch_size=4", "train.steps=20"
    small, free = (
        _run("train", folder / b, *recipe, f"memory.budget={b}") for b in ("400MB", "9GB")
    )
    unbounded = _run("eval", folder / "400MB", "memory.budget=9GB")
    scores = (
        f"mIoU {small['metrics']['miou']:.6f}, and {unbounded['metrics']['miou']:.6f} unbounded"
    )
    _row("FC-HarDNet-70, validation at 1024 x 2048", small, free["peak_bytes"], scores)


def large_pose_step(folder: Path, data: Path) -> None:
    recipe = "conf=pose_single", f"data.root={data / 'sleap-single-fly'}", "data.val_share=0.01"
    recipe += "model.width=64", "model.rate=1.5", "model.max_stride=64", "pose.output_stride=4"
    recipe += "train.batch_size=2", "train.steps=2"  # The first has no optimiser state yet.
    plain = _run("train", folder / "plain", *recipe)["peak_bytes"]
    summary = _run("train", folder / "half", *recipe, f"memory.budget={plain // 2}")
    _row("pose_single, 64 filters, 2 x 1024 x 1024", summary, plain, "with offload")


def main() -> None:
    cases = {
        case.__name__: case for case in (cityscapes_step, cityscapes_validation, large_pose_step)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", choices=cases, nargs="+", default=list(cases))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    args = parser.parse_args()
    print("| Case | Budget, MB | Peak | Plain | |\n|---|---|---|---|---|")
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), args.data)


if __name__ == "__main__":
    main()
