"""`python -m memfit COMMAND [conf=RECIPE] key=value ...`"""

import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "Check the data, plan the step and train. With no conf=, a demo on generated scenes.",
    "check": "Read all the data, report every problem, and draw a contact sheet.",
    "plan": "Predict memory and time for memory.budget and for common cards. Needs no GPU or data.",
    "verify": "Show, in float64, that the planned step equals the plain one.",
    "eval": "Score a trained run on its validation set, or on another labelled one.",
    "predict": "Write a trained run's masks, poses or layouts for a file or a folder.",
    "export": "Write a trained run as ONNX and as safetensors.",
}
_RUNNING = """\
  device=auto             auto, cpu, cuda or cuda:N
  memory.budget=4GB       the memory to stay in; by default the run's
  validation.window=512   sliding windows; also validation.overlap, .flip and .scales
  train.precision=bf16    by default the run's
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
  predict.ids=cityscapes  write labelIds, as the benchmark's server wants them
  predict.format=alto     for pages, in place of PAGE XML; also predict.right_to_left
{_RUNNING}""",
    "export": "  output=FILE             .onnx, .safetensors, or for pages .mlmodel",
}


def usage() -> str:
    commands = "".join(f"  {name:<9}{summary}\n" for name, summary in COMMANDS.items())
    return (
        f"Usage: memfit COMMAND [conf=RECIPE] key=value ...\n\n{commands}\n"
        "memfit COMMAND --help lists the keys."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(usage())
        return 0
    if command not in COMMANDS:
        print(f"Error: {command!r} is not a command.\n\n{usage()}", file=sys.stderr)
        return 2
    if command in _KEYS_FOR_A_RUN and {"-h", "--help"} & set(rest):
        print(
            f"Usage: memfit {command} run_dir=FOLDER key=value ...\n\n{COMMANDS[command]}\n\n"
            "  run_dir=FOLDER          the folder that train wrote, with the recipe and weights\n"
            f"  checkpoint=best         best or last\n{_KEYS_FOR_A_RUN[command]}"
        )
        return 0

    from memfit.cli.launch import launch  # It is slow to load, and the usage needs none of it.

    try:
        return launch(command, COMMANDS[command], rest)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
