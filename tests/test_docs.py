"""The manual matches the product."""

import re
import shlex
from pathlib import Path

import pytest

from memfit.cli.keys import all_keys, require_effective
from memfit.cli.overrides import key_of, prepared
from memfit.cli.usage import recipes
from tests import key_tables
from tests.runs import REPOSITORY, config

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(language):
    return [
        code for page in PAGES for code in re.findall(f"(?s)```{language}\n(.*?)```", text(page))
    ]


def test_the_tables_of_keys_are_made_from_the_fields():
    page = text(key_tables.PAGE)
    assert page == key_tables.updated(page), "Run: python -m tests.key_tables"


def test_every_key_and_recipe_is_described():
    described = set(re.findall(r"`([\w.]+)", text(REPOSITORY / "docs" / "configuration.md")))
    keys = all_keys()
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert (leaves | set(recipes())) - described == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", text(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_python_examples_run(capsys):
    for code in blocks("python"):
        exec(code, {})
    assert "gradient accumulation" in capsys.readouterr().out


def test_the_recipes_load():
    for code in blocks("yaml"):
        Path("mine.yaml").write_text(code)
        assert config(conf="mine.yaml").data.root


def test_the_commands_use_keys_that_they_accept():
    lines = re.findall(r"memfit (\w+) (.*)", "\n".join(blocks("bash")))
    assert len(lines) > 10
    for command, rest in (line for line in lines if line[0] != "run"):
        overrides = [word for word in shlex.split(rest) if not word.startswith(("-", "hydra"))]
        overrides = [
            word for word in overrides if not re.match(r"conf=.*\.", word)
        ]  # A user's file.
        for override in prepared(overrides, sweep=True):
            require_effective(command, key_of(override))
