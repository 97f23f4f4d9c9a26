"""Composes a configuration without Hydra's command line, and tries out what a hint would offer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memfit.cli.checking import validated
from memfit.cli.keys import UnknownKeyError, require_effective, require_known
from memfit.cli.overrides import by_key, explained, prepared
from memfit.cli.schema import register
from memfit.cli.usage import conf_folder
from memfit.config.keys import TRAINED
from memfit.errors import UserError

_MOST_TRIED = 6
_DECIDING = ("conf", "model", "task", "model._target_", "optim.name", "optim.schedule", "loss.name")


def composed(overrides: Sequence[str]) -> tuple[DictConfig, dict[str, str]]:
    """Return the composed configuration, and the keys that were set."""
    register()
    arguments = prepared(overrides)
    state = GlobalHydra.instance()
    outer, state.hydra = state.hydra, None  # The caller may be a Hydra application itself.
    try:
        with initialize_config_dir(str(conf_folder()), version_base="1.3"):
            return compose("config", arguments), by_key(arguments)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explained(error)) from None
    finally:
        GlobalHydra.instance().hydra = outer


@contextmanager
def offering_what_works(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """An unknown key's hint keeps only a key that this command and recipe would accept."""
    try:
        yield
    except UnknownKeyError as error:
        accepted = (
            k for k in error.offers[:_MOST_TRIED] if _accepts(command, arguments, error.key, k)
        )
        error.offers = [key] if (key := next(accepted, None)) else []
        raise


def _accepts(command: str, arguments: Sequence[str], wrong: str, key: str) -> bool:
    typed = by_key(each for each in arguments if "=" in each)
    try:
        require_effective(command, key)
        if command in TRAINED or wrong not in typed:  # The recipe is a run's, or is at fault.
            return True
        deciding = [f"{k}={typed[k].split(',')[0]}" for k in _DECIDING if k in typed]
        if key in _DECIDING:
            validated(*composed([*deciding, f"{key}={typed[wrong].split(',')[0]}"]))
            return True
        tree, keys = composed(deciding)
        require_known(key, task=tree.task)
        if key.startswith("model.") and key.partition(".")[2] not in tree.model:
            return False
        validated(OmegaConf.create(tree), [*keys, key])
    except UserError:
        return False
    return True
