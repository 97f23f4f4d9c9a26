"""The command runs as it would alone, and the user hears what became of the budget."""

import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.run.commands import LAUNCHER, python, run

posix = pytest.mark.skipif(os.name != "posix", reason="it uses POSIX's signals or shebangs")
TRAINING = """
import torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.Tanh(), torch.nn.Conv2d(32, 3, 3))
for width in (64, 64, 62):
    model(torch.ones(16, 3, 64, width)).mean().backward()
"""


def test_input_output_arguments_and_status_pass_through(tmp_path):
    code = "import sys; print(input(), sys.argv[1:]); print('e', file=sys.stderr); sys.exit(7)"
    arguments = "--help", "--", "a b", "--budget=1"
    done = run(
        sys.executable, "-c", code, *arguments, input="é", environment={"TMPDIR": str(tmp_path)}
    )
    assert (done.returncode, done.stdout) == (7, f"é {[*arguments]}\n")
    assert (done.stderr.splitlines()[0], done.report["exit_status"]) == ("e", 7)
    assert list(tmp_path.iterdir()) == []


def test_neither_the_launcher_nor_the_hook_loads_anything_heavy():
    loaded = "print({'torch', 'hydra', 'numpy'} & set(sys.modules))"
    child = [sys.executable, "-c", f"import sys; {loaded}"]
    code = f"import sys; from memfit.cli.main import main; main(['run', *{child}]); {loaded}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n" * 2


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--budget", "lots", "--", "python"], 2, "--budget: 'lots' is not a memory budget"),
        (["--budget", "6GB"], 2, "give a command"),
        (["--report", ".", "--", "python"], 2, "--report: . cannot be written"),
        (["--", "no-such-tool"], 127, "no-such-tool cannot be started"),
    ],
)
def test_a_bad_command_line(arguments, status, words):
    done = subprocess.run([*LAUNCHER, *arguments], capture_output=True, text=True)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (
        status,
        True,
        False,
    )


def test_the_users_own_sitecustomize_runs_and_the_path_is_as_it_was():
    Path("sitecustomize.py").write_text("MARK = 1")
    code, path = (
        "import sys, sitecustomize; print(sitecustomize.MARK, sys.path)",
        {"PYTHONPATH": "."},
    )
    alone = subprocess.check_output([sys.executable, "-c", code], env=os.environ | path, text=True)
    assert python(code, environment=path).stdout == alone


def waiting(code="", **options):
    """Start a command that writes down the signals that it gets."""
    code = f"""
import os, signal, time
for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(each, lambda number, frame: print(number, flush=True))
print(os.getpid(), flush=True)
{code or "input()"}"""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
    # Tests that a shell has started in the background would hand down an ignored SIGINT.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    launcher = subprocess.Popen([*LAUNCHER, sys.executable, "-c", code], **pipes, **options)
    return launcher, int(launcher.stdout.readline())


@posix
@pytest.mark.slow
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_each_signal_arrives_once(send):
    launcher, _ = waiting()
    for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        getattr(os, send)(launcher.pid, number)
        assert int(launcher.stdout.readline()) == number
        time.sleep(0.6)
    assert (launcher.communicate("\n")[0], launcher.returncode) == ("", 0)


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, 9])
def test_it_dies_of_the_signal_that_the_command_died_of(number):
    default = f"signal.signal({number}, signal.SIG_DFL)" if number != 9 else "pass"
    assert (
        python(f"import os, signal; {default}; os.kill(os.getpid(), {number})").returncode
        == -number
    )


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells a child of its parent's death"
)
def test_nothing_is_left_running_when_it_is_killed(tmp_path):
    launcher, _ = waiting("time.sleep(60)", env=os.environ | {"TMPDIR": str(tmp_path)})
    children = psutil.Process(launcher.pid).children()
    launcher.kill()
    launcher.communicate(timeout=20)
    left = psutil.wait_procs(children, timeout=2)[1]
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_a_tool_in_its_own_environment_gets_memfit_and_none_of_its_dependencies():
    venv.create("other")
    (packages,) = Path("other").glob("**/site-packages")
    wanted = "torch", "numpy", "nvidia", "sympy", "mpmath", "typing_extensions", "functorch"
    for entry in {*Path(torch.__file__).parents[1].iterdir(), Path(np.__file__).parent}:
        if entry.name.startswith(wanted) and "vision" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (program,) = (
        Path("other").glob("*/python") if os.name == "posix" else Path().glob("*/*/python.exe")
    )
    code = (
        TRAINING + "import importlib.util as u; print(u.find_spec('hydra'), u.find_spec('tests'))"
    )
    done = run(program, "-c", code, options=["--budget", "10MB"])
    assert (done.stdout, done.report["steps"]) == ("None None\n", 3)
    assert done.stderr.count("Plan: gradient accumulation") == len(done.report["plans"]) == 1
    assert 2 * done.report["peak_bytes"] <= 2e7 < done.report["plain_peak_bytes"]
    assert "3 training steps took at most" in done.stderr


@pytest.mark.slow
def test_all_the_weights_of_a_process_and_adams_state_count_from_the_first_step():
    code = """
import copy, torch
model = torch.nn.Linear(1000, 1000)
average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
model(torch.ones(2, 1000)).sum().backward()
"""
    assert python(code).report["peak_bytes"] > 5 * 4e6  # The fifth is the gradient.


@pytest.mark.slow
def test_a_refusal_names_a_budget_that_works_even_if_the_tool_hides_it():
    code = f"try:\n    exec({TRAINING!r})\nexcept RuntimeError:\n    pass"
    refused = python(code, options=["--budget", "1MB", "--no-offload"])
    assert "No plan fits" in refused.stderr
    budget = refused.stderr.split("Try --budget ")[1].rstrip(".\n")
    report = python(code, options=["--budget", budget, "--no-offload"]).report
    assert (report["steps"], report["warnings"], report["plans"][0]["offloaded_bytes"]) == (
        3,
        [],
        0,
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-I", "-c", "pass"], "started no Python that memfit could reach"),
        (["-c", "pass"], "no Python that memfit reached loaded torch"),
        (["-c", "import torch"], "loaded torch, but made no backward pass"),
        (["-c", "import torch; torch.ones(1).requires_grad_().backward()"], "WITHOUT a budget"),
    ],
)
def test_it_says_why_no_step_was_seen(arguments, cause):
    done = run(sys.executable, *arguments)
    (warning,) = done.report["warnings"]
    assert (done.returncode, cause in warning, warning in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("torch_file", "words"),
    [
        ("__version__ = '2.5.1+cu121'", "its torch 2.5.1+cu121 is too old"),
        (
            "import sys; sys.version_info, sys.version = (3, 10), '3.10.4 x'",
            "Python 3.10.4 is too old",
        ),
    ],
)
def test_an_old_environment_runs_as_it_is_and_is_named(torch_file, words):
    Path("torch.py").write_text(torch_file)
    done = python("import torch; print('trained')")
    assert (done.returncode, done.stdout, words in done.stderr) == (0, "trained\n", True)


@posix
def test_a_tool_that_pipx_has_installed_is_reached():
    code = "import sys; print('elsewhere' in str(sys.path))"
    Path("tool").write_text(f"#!{sys.executable} -E\n{code}")
    Path("tool").chmod(0o755)
    done = run("./tool", environment={"PYTHONPATH": "elsewhere"})
    assert (done.stdout, "memfit reached loaded torch" in done.stderr) == ("False\n", True)
