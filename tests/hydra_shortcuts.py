"""Spares Hydra the work that it would repeat for each of the thousand commands in the tests."""

import copy
import pickle

from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf.base import Metadata


def _loading_once(load):
    """Each caller still gets a copy of its own."""
    known = {}

    def load_config(source, config_path):
        key = source.provider, source.path, config_path
        if key not in known:
            known[key] = pickle.dumps(load(source, config_path))
        return pickle.loads(known[key])

    return load_config


def _copy_of_metadata(metadata, memo):
    """All else that it holds is immutable."""
    twin = object.__new__(type(metadata))
    vars(twin).update(vars(metadata))
    twin.flags = copy.copy(metadata.flags)
    cache = metadata.resolver_cache
    twin.resolver_cache = copy.deepcopy(cache, memo) if cache else cache.copy()
    return twin


def install():
    """Hydra's own files and the schemas never change. Recipe files are read every time."""
    Plugins.instance()  # It loads the sources' classes anew.
    for source in map(SourcesRegistry.instance().resolve, ("pkg", "structured")):
        source.load_config = _loading_once(source.load_config)
    ConfigStore.__deepcopy__ = lambda store, memo: store
    Metadata.__deepcopy__ = _copy_of_metadata
