"""The API reference matches the docstrings and signatures."""

import re
import runpy
from pathlib import Path

import expfam_jax as ef

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "reference.md").read_text(encoding="utf-8")
GENERATOR = runpy.run_path(str(DOCS / "reference.py"))

DOCSTRING = """\
Fit a model.

Args:
    x: the data, with a description
        that continues on a second line.

    *names, **options: other arguments.

Returns:
    An array, with a description
    that continues on a second line.

>>> 1 + 1
2"""


class BaseResult:
    """A result.

    Attributes:
        status: the status code.
    """

    count: int
    """The number of observations."""

    def confint(self, level=0.95):
        """Return intervals."""


class DerivedResult(BaseResult):
    def confint(self, level=0.9): ...


def test_reference_page_is_current():
    assert GENERATOR["render_page"]() == PAGE, "Run `python docs/reference.py`."


def test_every_public_name_except_a_family_has_an_entry_and_a_link():
    names = {name for name in ef.__all__ if not isinstance(getattr(ef, name), ef.Family)}
    assert set(re.findall(r"^### `ef\.(\w+)`$", PAGE, re.MULTILINE)) == names
    assert set(re.findall(r"\[`(\w+)`\]\(#", PAGE)) == names


def test_page_has_no_internal_methods_or_memory_addresses():
    assert not re.search(r"`(ranks|derive|joint|whole|tree_flatten)\(| at 0x", PAGE)


def test_arguments_render_as_a_list_and_returns_as_prose():
    assert list(GENERATOR["render_docstring"](DOCSTRING)) == [
        "Fit a model.",
        "**Arguments**",
        "- `x`: the data, with a description that continues on a second line.\n"
        "- `*names, **options`: other arguments.",
        "**Returns**",
        "An array, with a description\nthat continues on a second line.",
        "```pycon\n>>> 1 + 1\n2\n```",
    ]


def test_members_include_those_of_base_classes():
    assert list(GENERATOR["render_members"](DerivedResult)) == [
        "**Attributes**",
        "- `status`: the status code.",
        "**Members**",
        "- `confint(level=0.9)`: Return intervals.\n- `count`: The number of observations.",
    ]
