"""Runs benchmarks, stores their results as JSON, and makes the manual's tables from those."""

import argparse
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks import manual
from benchmarks.devices import default_device
from benchmarks.session import Session

HEADLINE = {
    "step": "step:hardnet",
    "wrap": "step:wrapped",
    "published": "published:recipes",
    "startup": "startup:budgets",
}
BENCHMARKS = HEADLINE | {
    "sixteen-bits": "step:in_16_bits",
    "step-unet": "step:unet",
    "step-deeplab": "step:deeplab",
    "budgets": "budgets:shares",
    "bands": "bands:targets",
    "growth": "bands:growth",
    "stock-predicted": "stock:predicted",
    "stock-measured": "stock:measured",
    "large-estimated": "large:estimated",
    "large-measured": "large:measured",
    "width": "width.timing:commands",
    "cards": "cards:plans",
    "tools": "tools.trials:tools",
    "accuracy": "studies.accuracy:ways",
    "pretrained": "studies.pretrained:masks",
    "pretrained-pose": "studies.pretrained:poses",
    "volumes": "studies.volumes:beside_nnunet",
    "patches": "studies.volumes:patches",
    "pose": "studies.pose:recipes",
    "tracks": "studies.tracks:flies",
    "pages": "studies.pages:from_scratch",
    "fine-tuning": "studies.pages:fine_tuning",
    "polygons": "studies.polygons:ink",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = f"{', '.join(BENCHMARKS)}; by default the first four. `manual` only makes the tables"
    parser.add_argument("names", nargs="*", default=HEADLINE, metavar="NAME", help=names)
    parser.add_argument("--device", default=default_device(), help="such as cuda, cpu or sim")
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--only", nargs="+", default=[], help="parts of the wanted rows' names")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="labelled sets")
    parser.add_argument("--keep", type=Path, help="a folder for the runs and the environments")
    args, missed = parser.parse_args(), []
    if unknown := set(args.names) - {*BENCHMARKS, "manual"}:
        parser.error(f"{', '.join(unknown)} is not one of {names}.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in args.names if name != "manual"):
            folder = Path(args.keep or scratch, name).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            session = Session(args.device, args.precision, args.only, args.data.resolve(), folder)
            pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")(session)
            session.store(name)
            missed += session.missed
    manual.update()
    sys.exit(f"These have missed a target: {'; '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
