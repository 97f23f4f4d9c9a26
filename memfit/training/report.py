"""Writes `report.html` and `scores.csv`, which show how a run has fared."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from memfit.autoscale.plan import Plan, format_bytes
from memfit.data.destinations import is_somebodys
from memfit.errors import UserError
from memfit.files import CREATOR, replacing
from memfit.tables import write_csv
from memfit.task.base import Model
from memfit.task.validation import Evaluation
from memfit.training import plots
from memfit.training.progress import Progress
from memfit.training.reporting import flattened

_FILES = "report.html", "scores.csv"


@dataclass
class Report:
    folder: Path
    key: str
    """This setting chose the folder."""
    model: Model
    prefix: str = ""

    def __post_init__(self) -> None:
        """It refuses to replace somebody's own files."""
        self.page, self.table = (self.folder / f"{self.prefix}{name}" for name in _FILES)
        self._columns = "sample", self.model.task.score_name
        start = ",".join(self._columns).encode()
        is_theirs = self.table.is_file() and not self.table.read_bytes().startswith(start)
        if path := self.table if is_theirs else is_somebodys(self.page) and self.page:
            raise UserError(
                f"{path} exists, and memfit did not write it. Rename it, or change {self.key}."
            )

    def write(
        self,
        subject: str,
        evaluation: Evaluation | None,
        progress: Progress,
        plans: dict[str, Plan],
        peak_bytes: int | None,
    ) -> None:
        """`subject` says what was scored. `plans` are named by what they are for."""
        task = self.model.task
        shown: dict[str, Any] = dict(subject=subject, plans=plans, progress=progress, task=task)
        shown |= dict(name=self.folder.name, creator=CREATOR, evaluation=evaluation)
        shown |= dict(peak=peak_bytes and format_bytes(peak_bytes), table=self.table.name)
        shown |= dict(legend=task.legend(self.model.metadata), plots=plots, svg=_svg, jpeg=_jpeg)
        text = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
        page = jinja2.Template(text, autoescape=True, trim_blocks=True).render(shown)
        with replacing(self.page, self.key) as file:
            file.write(page.encode(errors="backslashreplace"))
        if evaluation:
            with replacing(self.table, self.key) as file:
                write_csv(file, self._rows(evaluation))

    def _rows(self, evaluation: Evaluation) -> Iterator[list[Any]]:
        first = dict(flattened(evaluation.samples[0].row))
        others = [k for k, v in first.items() if k not in self._columns and not isinstance(v, list)]
        yield [*self._columns, *others]
        for sample in evaluation.samples:
            yield [sample.name, sample.score, *map(dict(flattened(sample.row)).get, others)]


def _svg(content: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(content).decode()}"


def _jpeg(picture: np.ndarray) -> str:
    Image.fromarray(picture).save(out := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
