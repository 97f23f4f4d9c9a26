"""Reads which labels a DeepLabCut project's `config.yaml` chooses for training."""

from dataclasses import dataclass, field
from pathlib import Path

from memfit.data.file_index import as_written
from memfit.data.text import folded, read_yaml
from memfit.errors import UserError, first_of, malformed_refused


@dataclass
class Project:
    file: Path
    scorer: str = ""
    videos: list[str] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    edges: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path, warnings: list[str]) -> "Project":
        project = cls(file)
        if not file.is_file():
            return project
        settings = read_yaml(file, as_typed=True) or {}
        with malformed_refused(file, "DeepLabCut"):
            project.scorer = str(settings.get("scorer") or "").strip()
            videos = (as_written(str(video)) for video in settings.get("video_sets") or ())
            project.videos = [video.stem for video in videos if video.suffix]  # Demos have a note.
            parts = settings.get("bodyparts")
            parts = parts if isinstance(parts, list) else settings.get("multianimalbodyparts")
            project.parts = list(dict.fromkeys(str(part).strip() for part in parts or ()))
        try:
            project.edges = [(str(a), str(b)) for a, b in settings.get("skeleton") or ()]
        except (TypeError, ValueError):
            warnings.append(f"The skeleton in {file} cannot be read, and is not used.")
        return project

    def chosen_files(self, files: list[Path], warnings: list[str]) -> list[Path]:
        """Return the scorer's files in the folders of the listed videos.

        A setting that fits no file at all is passed over, as in a project that was only copied.
        """
        videos, scorer = set(map(folded, self.videos)), folded(f"CollectedData_{self.scorer}")
        for key, value, chosen in (
            ("video_sets", videos, lambda file: folded(file.parent.name) in videos),
            ("scorer", self.scorer, lambda file: folded(file.stem) == scorer),
        ):
            kept = list(filter(chosen, files))
            if value and not kept:
                warnings.append(f"No labels fit the {key} in {self.file}, so that is passed over.")
            elif value and len(kept) < len(files):
                left_out = first_of(file for file in files if not chosen(file))
                warnings.append(f"The {key} in {self.file} leaves out {left_out}.")
                files = kept
        return files

    def chosen_parts(self, labelled: list[str], warnings: list[str]) -> list[str]:
        if not self.parts:
            return labelled
        if not set(self.parts) & set(labelled):
            raise UserError(
                f"{self.file} lists the body parts {first_of(self.parts)}, and the labels have "
                f"{first_of(labelled)}. List those."
            )
        if left_out := [part for part in labelled if part not in self.parts]:
            warnings.append(f"The bodyparts in {self.file} leave out {first_of(left_out)}.")
        return self.parts
