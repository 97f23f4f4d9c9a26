"""What `--help` prints. It loads neither torch nor Hydra, and a test holds it to the schema."""

import textwrap
from pathlib import Path

COMMANDS = {
    "train": "Check the data, plan the step and train. With no conf=, a demo on generated scenes.",
    "check": "Read all the data, report every problem, and draw a contact sheet.",
    "plan": "Predict memory and time for memory.budget and for common cards. Needs no GPU or data.",
    "verify": "Show, in float64, that the planned step equals the plain one.",
    "eval": "Score a trained run on its validation set, or on another labelled one.",
    "predict": "Write a trained run's masks, poses or layouts for a file or a folder.",
    "export": "Write a trained run as ONNX and as safetensors.",
    "run": "Run somebody else's training command, unedited, inside a budget.",
}
KEYS = {
    "of every task": {
        "": "task run_dir resume weights seed device logger about format",
        "memory": "budget micro_batch accumulation_steps bands checkpointing offload exact",
        "train": "batch_size steps epochs min_epoch_steps val_every precision patience min_delta "
        "min_steps max_non_finite save_minutes",
        "optim": "name lr weight_decay momentum nesterov betas eps amsgrad clip_norm schedule "
        "warmup_steps hold min_lr power milestones factor patience cooldown groups "
        "decay_norms_and_biases layer_decay frozen ema_decay _target_ args",
        "data": "root val_share split_seed fold folds scale workers",
        "augment": "scale_range steps",
        "plan": "explain seconds",
    },
    "of the models, which model= chooses among": {
        "model": "name width depth norm xavier variant rate max_stride spec arch encoder "
        "pretrained args repo residual _target_ stride",
    },
    "of segmentation": {
        "data": "format generated _target_ args skip_unlabelled num_classes class_names "
        "class_values colours ignore_index binary_threshold group_by crop channels window mean std "
        "bgr short_side",
        "augment": "antialias horizontal_flip vertical_flip rare_class_share max_class_share",
        "loss": "name class_weights gamma top_k threshold dice_weight ohem_threshold "
        "ohem_min_kept aux_weights _target_ args",
        "validation": "window overlap flip scales",
    },
    "of volumes, beside loss.* and the keys for classes": {
        "data": "crop spacing normalisation window group_by cache_dir",
        "augment": "foreground_share rotation flip intensity",
        "validation": "overlap flip",
    },
    "of pose": {
        "pose": "method output_stride sigma missing anchor paf_stride paf_sigma edges symmetries "
        "paf_weight peak_weight hard_weight hard_ratio min_hard max_hard",
        "data": "val_root far_points colour num_nodes crop",
        "augment": "rotation shift horizontal_flip vertical_flip",
        "validation": "threshold max_instances oks_sigma",
        "": "centroid instance",
    },
    "of pages": {
        "pages": "line_types region_types merge_lines merge_regions line_width line_position "
        "padding resize dice_weight",
        "data": "val_root height",
        "augment": "rotation",
        "validation": "threshold",
    },
}
_RUNNING = """\
  device=auto             auto, cpu, cuda, cuda:N, mps, xpu or any other of torch's
  memory.budget=4GB       the memory to stay in; by default the run's
  validation.window=512   sliding windows; also validation.overlap, .flip and .scales
  train.precision=bf16    by default the run's
  weights=FILE            a model of kraken's, in place of run_dir
  data.scale=0.5          by default the run's"""
_KEYS_FOR_A_RUN = {
    "eval": f"""\
  input=FOLDER            another labelled set (data.root=FOLDER for the run's own, moved)
  eval.split=test         train, val or test
  output=FILE.json        by default eval.json in run_dir
{_RUNNING}""",
    "predict": f"""\
  input=FILE_OR_FOLDER    the images, or for pose also videos
  output=FOLDER           by default in run_dir; for pose a .slp or .csv file
  predict.overlays=true   also draw the masks over the images
  predict.probabilities=true
                          also write each class's probabilities
  predict.ids=cityscapes  write labelIds, as the benchmark's server wants them
  predict.frames=100-199  for pose; of a .slp file also labelled or suggested
  predict.tracking=true   for pose: keep identities
  predict.format=alto     for pages, in place of PAGE XML; also predict.right_to_left
{_RUNNING}""",
    "export": "  output=FILE             .onnx, .safetensors, or for pages .mlmodel",
}


def usage() -> str:
    commands = "".join(f"  {name:<9}{summary}\n" for name, summary in COMMANDS.items())
    return (
        f"Usage: memfit COMMAND [conf=RECIPE] key=value ...\n"
        f"       memfit run [--budget 6GB] -- COMMAND ...\n\n{commands}\n"
        "memfit COMMAND --help lists the keys."
    )


def usage_of(command: str) -> str:
    if command in _KEYS_FOR_A_RUN:
        return (
            f"Usage: memfit {command} run_dir=FOLDER key=value ...\n\n{COMMANDS[command]}\n\n"
            "  run_dir=FOLDER          the folder that train wrote, with the recipe and weights\n"
            f"  checkpoint=best         best or last\n{_KEYS_FOR_A_RUN[command]}"
        )
    lists = {"Recipes": ", ".join(recipes())}
    for title, sections in KEYS.items():
        keys = (f"{s}.{k}".lstrip(".") for s, names in sections.items() for k in names.split())
        lists[f"Keys {title}"] = " ".join(keys)
    blocks = (
        f"{title}:\n{textwrap.indent(textwrap.fill(text, 98), '  ')}"
        for title, text in lists.items()
    )
    return "\n\n".join(
        [
            f"Usage: memfit {command} [conf=RECIPE | conf=FILE.yaml] key=value ...",
            COMMANDS[command],
            *blocks,
            "--cfg job shows a recipe's values. -m runs a sweep (-m optim.lr=0.01,0.02).\n"
            "--hydra-help lists Hydra's other flags.",
        ]
    )


def conf_folder() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def recipes() -> list[str]:
    return sorted(path.stem for path in (conf_folder() / "conf").glob("*.yaml"))
