"""How `check` grows with a set, and how fast one loader worker makes Cityscapes samples."""

import os
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks import measure
from benchmarks.gauge import FOR_MEMORY
from memfit.autoscale.device.host import read_counter
from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.cli.main import main as command
from memfit.data.augmentation import A
from memfit.tasks.segmentation.readers.cityscapes import CLASSES
from memfit.tasks.segmentation.readers.generated import Scene

_SIZE = (1024, 2048)
_LABEL_IDS = np.array([label_id for _, label_id, _ in CLASSES], np.uint8)


def write_cityscapes(root: Path, count: int, distinct: int = 10) -> None:
    """With grain that makes each PNG about as large as the real ones, 2.3 MB."""
    first: dict[int, list[Path]] = {}
    for number in range(count):
        split, stem = "val" if number % 10 == 0 else "train", f"ulm_{number:06}_000019"
        paths = [
            root / "leftImg8bit" / split / "ulm" / f"{stem}_leftImg8bit.png",
            root / "gtFine" / split / "ulm" / f"{stem}_gtFine_labelIds.png",
        ]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        if first.setdefault(number % distinct, paths) is not paths:
            for source, path in zip(first[number % distinct], paths, strict=True):
                path.hardlink_to(source)
            continue
        image, mask = Scene(number, len(CLASSES), _SIZE).load(None)
        Image.fromarray(cv2.GaussianBlur(image, (0, 0), 1.5)).save(paths[0])
        Image.fromarray(_LABEL_IDS[mask.values.clip(max=len(CLASSES) - 1)]).save(paths[1])


def _check(root: Path) -> tuple[float, float, int]:
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    seconds = []
    with open(os.devnull, "w") as null, redirect_stdout(null):
        command(["check", "data.crop=16", f"run_dir={root / 'warm-up'}"])
        Path("/proc/self/clear_refs").write_text("5")
        for _ in ("first", "cached"):
            start = time.perf_counter()
            recipe = validated(*composed_from("seg_cityscapes", [f"data.root={root}"])).recipe()
            assert not recipe.check().errors
            seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1], read_counter("/proc/self/status", "VmHWM")


def _loading(root: Path, samples: int = 60) -> dict[str, float]:
    """Seconds a sample, on one thread."""
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    recipe = validated(*composed_from("seg_cityscapes", [f"data.root={root}"])).recipe()
    checked = recipe.check()
    ours, pairs = recipe.training_set(checked), checked.splits["train"]
    steps = [
        A.RandomScale((-0.5, 1.0), p=1),
        A.RandomCrop(1024, 1024, pad_if_needed=True, fill_mask=255),
    ]
    pipeline = A.Compose([*steps, A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()], seed=0)
    train_ids = np.full(256, 255, np.uint8)
    train_ids[_LABEL_IDS] = range(len(CLASSES))

    def with_pillow(index: int) -> tuple[np.ndarray, np.ndarray]:
        pair = pairs[index].sample
        return np.array(Image.open(pair.image_name)), np.array(Image.open(pair.mask_name))

    def with_ours(index: int) -> tuple[np.ndarray, np.ndarray]:
        image, mask = pairs[index].sample.load(checked.masks)
        return image, mask.values

    def resize_then_crop(image: np.ndarray, mask: np.ndarray) -> None:
        pipeline(image=image, mask=cv2.LUT(mask, train_ids))["image"].contiguous()

    ways = {
        "Resize, then crop (Pillow and albumentations)": lambda e, i: resize_then_crop(
            *with_pillow(i)
        ),
        "The same, with memfit's PNG decoder": lambda e, i: resize_then_crop(*with_ours(i)),
        "memfit": lambda e, i: ours[e, i],
        "Decoding alone": lambda e, i: with_ours(i),
    }
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(3):
        for name, way in ways.items():
            pipeline.set_random_seed(0)
            start = time.perf_counter()
            for number in range(samples):
                way(number, number % len(ours))
            best[name] = min(best[name], (time.perf_counter() - start) / samples)
    return best


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("| Images | Check, s | Cached, s | Process's peak, MiB |\n|---|---|---|---|")
        for count in (100, 1000):
            write_cityscapes(root := Path(folder) / str(count), count)
            first, cached, peak = measure.in_fresh_process(FOR_MEMORY, _check, root)
            print(f"| {count} | {first:.1f} | {cached:.2f} | {peak / 2**20:.0f} |", flush=True)
        times = measure.in_fresh_process({}, _loading, Path(folder) / "100")
    print("\n| One worker | ms a sample | Speed |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {1000 * seconds:.1f} | {next(iter(times.values())) / seconds:.2f} |")


if __name__ == "__main__":
    main()
