"""Makes the tables of docs/configuration.md. To write them, run: python -m tests.key_tables"""

import re
from pathlib import Path

from memfit.cli import usage
from memfit.models.settings import MODELS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"


def table(headings, rows):
    head, *body = (f"| {' | '.join(row)} |\n" for row in [headings, *rows])
    return head + "|---" * len(headings) + "|\n" + "".join(body)


def key_row(key):
    default = usage.default(key)
    return f"`{key.name}`", default and f"`{default}`", usage.meaning(key)


def tables():
    def named(heading, meanings):
        return table((heading, "What it is"), ((f"`{k}`", text) for k, text in meanings.items()))

    headings = "Key", "Default", "Meaning"
    own = [(f"`{name}`", *key_row(key)) for name in MODELS for key in usage.model_keys(name)]
    return {
        "recipes": named("`conf=`", usage.choices("conf")),
        "models": named("`model=`", usage.models()),
        "model keys": table(("`model=`", *headings), own),
    } | {
        name or "shared": table(headings, map(key_row, keys)) for name, keys in usage.keys_by_task()
    }


def updated(page):
    made = tables()
    return re.sub(r"(?s)(<!-- keys: (.*?) -->\n).*?(?=<!-- end)", lambda m: m[1] + made[m[2]], page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
