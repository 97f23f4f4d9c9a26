"""A task supplies what differs between kinds of labels. The order of the work is written here."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import nn

from memfit.config.base import Config
from memfit.data.splitting import held_out
from memfit.files import Record
from memfit.models.outputs import class_tensors
from memfit.models.transfer import Pretrained, transfer
from memfit.task.checking import CheckedSet
from memfit.task.pictures import Legend
from memfit.task.predicting import Predictions
from memfit.task.samples import Samples
from memfit.task.validation import Validation
from memfit.task.workload import Exportable, Predictors, Workload


@dataclass(frozen=True)
class BaseMetadata:
    """Holds what is learnt from the data, and is needed to resume a run or to use its weights.

    A subclass also has `class_names`, which name the network's output maps.
    """

    normalisation: Record | None = field(default=None, kw_only=True)
    """This is the `mean`, `std` and `bgr` that the first weights or the user have asked for."""

    def plain(self) -> Record:
        """Return it in the types that JSON has."""
        return asdict(self) | {"class_names": self.class_names}  # type: ignore[attr-defined]

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(**{item.name: record[item.name] for item in fields(cls)})


@dataclass
class Model:
    """Joins a network with all that is needed to use it."""

    task: "Task[Any, Any]"
    metadata: Any
    workload: Workload
    companions: dict[str, "Model"] = field(default_factory=dict)
    """These are the other stages of its pipeline, by name."""


C = TypeVar("C", bound=Config)
D = TypeVar("D", bound=CheckedSet[Any, Any])


class Task(ABC, Generic[C, D]):
    """`C` is its configuration, and `D` the set that it reads."""

    metadata_class: ClassVar[type[BaseMetadata]]
    score_name: ClassVar[str]
    panels: ClassVar[str] = "the truth, and the prediction"
    """A validation's picture shows these, from left to right."""
    empty_report: ClassVar[Record] = {}
    """This is its part of `check.json` for a set that cannot be read at all."""

    def __init__(self, config: C) -> None:
        self.config = config

    @abstractmethod
    def read(self, known: Any) -> D:
        """Decode each sample once, in the set's own splits. `known` is a run's metadata."""

    def held_out(self, entries: list[Any]) -> set[str]:
        """Return the names of the entries to validate on, where the set has no such split."""
        names, digests = [e.name for e in entries], [e.digest for e in entries]
        return held_out(names, list(map(self.group_of, names)), digests, self.config.data)

    def group_of(self, name: str) -> str:
        """The samples of a group stay on one side of a split."""
        return name

    @abstractmethod
    def fit_metadata(self, data: D) -> BaseMetadata: ...

    def inspect(self, data: D, is_new: bool) -> None:
        """Add the faults that show only once the set has its splits and its metadata."""

    def assumed_metadata(self) -> tuple[BaseMetadata, list[str]] | None:
        """Return some for planning without data, and what was assumed, or None to read the data."""
        return None

    def adapt_metadata(self, data: D | None, given: Pretrained) -> Any:
        """Return the metadata for a run that starts from these weights, or for them alone."""
        assert data is not None
        return data.metadata

    def normalised(self, metadata: Any, given: Pretrained | None) -> Any:
        """Return a new run's metadata with the normalisation that its first weights expect."""
        model, data = self.config.model, vars(self.config.data)
        if given and "normalisation" in given.metadata:
            own = given.metadata["normalisation"]
        else:
            own = model.normalisation() if given or model.origin() else None
        own = (own or {}) | {name: data[name] for name in ("mean", "std") if data.get(name)}
        return replace(metadata, normalisation=own or None)

    @abstractmethod
    def network(self, metadata: Any, maps: int, download: bool = False) -> nn.Module:
        """Build the module with the weights. `download` allows pretrained ones to be fetched."""

    @abstractmethod
    def workload(self, metadata: Any, network: nn.Module) -> Workload: ...

    @abstractmethod
    def samples(self, data: D) -> Samples[Any]: ...

    def describe(self, data: D) -> list[str]:
        """Return what a run says of its data, after the counts of samples."""
        return []

    def legend(self, metadata: Any) -> Legend:
        """Return what the colours in its pictures mean."""
        return []

    @abstractmethod
    def validation(
        self, data: D, split: str, model: Model, predictors: Predictors
    ) -> Validation[Any, Any]: ...

    @abstractmethod
    def labeller(self, model: Model, predictors: Predictors) -> Callable[..., Any]:
        """Return what `memfit.load` calls on an array or a path."""

    @abstractmethod
    def predictions(self, labeller: Any, source: Path, output: Path) -> Predictions[Any]:
        """Return the work of `predict`, which writes what the labeller gives."""

    @abstractmethod
    def exportable(self, model: Model) -> Exportable: ...

    def check(self, record: Record | None = None, foreign: bool = False) -> D:
        """Read the set, split it, learn from it, and gather its faults.

        Args:
            record: This is what an earlier run has stored of its data, which then holds.
            foreign: It may not be that run's set. If it has no splits, it is all for validation.
        """
        known = self.metadata_class.of(record) if record else None
        data = self.read(known)
        splits = data.splits
        if not splits["train"]:
            only = "val" if splits["val"] else "test"
            splits["train"], splits[only] = splits[only], []
        if self.config.data.fold is not None and not foreign:  # Its validation samples join in.
            splits["train"], splits["val"] = splits["train"] + splits["val"], []
        if not splits["val"] and foreign:
            data.set_aside(data.unseen(record["training_pixels"] if record else []))
        elif not splits["val"]:
            data.set_aside(
                set(record["held_out"] or ()) if record else self.held_out(splits["train"])
            )
        data.metadata = known or self.fit_metadata(data)
        data.note_duplicates()
        self.inspect(data, is_new=not known)
        if not (known or data.errors):
            data.note_if_few()
        return data

    def build(self, metadata: Any, download: bool = False) -> Model:
        torch.manual_seed(self.config.seed)
        network = self.network(metadata, len(metadata.class_names), download)
        return Model(self, metadata, self.workload(metadata, network))

    def start_from(self, given: Pretrained, model: Model) -> list[str]:
        """Load the weights that fit, and return a report on them."""
        names, network = model.metadata.class_names, model.workload.network
        heads = class_tensors(network, len(names), partial(self.network, model.metadata))
        return transfer(network, given, heads, names, getattr(self.config.data, "bgr", False))


def task_of(config: Config) -> Task[Any, Any]:
    task: Task[Any, Any] = pkgutil.resolve_name(config.implementation)(config)
    return task
