"""The code in the manual and the examples runs under JAX's defaults, and prints what is shown."""

import doctest
import math
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# The reference is omitted because its examples are the package's own doctests.
PAGES_WITH_CODE = [
    page for page, text in PAGES.items() if "```py" in text and page != "docs/reference.md"
]
CODE_BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
# Printed results have six to eight digits, of which the last may depend on the processor.
OUTPUT_TOLERANCE = 2e-5


class NumericOutputChecker(doctest.OutputChecker):
    """Ignores whitespace, and compares numbers within `OUTPUT_TOLERANCE`."""

    def check_output(self, expected, actual, optionflags):
        expected_text, actual_text = (
            "".join(NUMBER.sub("#", text).split()) for text in (expected, actual)
        )
        return expected_text == actual_text and all(
            math.isclose(float(a), float(b), rel_tol=OUTPUT_TOLERANCE)
            for a, b in zip(NUMBER.findall(expected), NUMBER.findall(actual), strict=True)
        )


def list_anchors(text):
    """Return the anchors of the headings, where a repeated anchor gets the suffix "-1"."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-1" if anchor in anchors else anchor)
    return anchors


def run_example(name):
    with jax.enable_x64(False):
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page == "README.md" else [pytest.mark.slow])
        for page in PAGES_WITH_CODE
    ],
)
def test_page_prints_the_output_that_it_shows(page):
    """A page's blocks share one namespace, and each `pycon` block is a doctest."""
    text, namespace = PAGES[page], {}
    runner = doctest.DocTestRunner(NumericOutputChecker(), verbose=False)
    for block in CODE_BLOCK.finditer(text):
        language, source = block.groups()
        line_index = text.count("\n", 0, block.start(2))
        with jax.enable_x64(False):
            if language == "python":
                exec(compile("\n" * line_index + source, page, "exec"), namespace)
            else:
                test = doctest.DocTestParser().get_doctest(source, {}, page, page, line_index)
                test.globs, report = namespace, []
                results = runner.run(test, out=report.append, clear_globs=False)
                assert results.attempted and not results.failed, "".join(report)
    assert "ef" in namespace


@pytest.mark.parametrize(
    ("actual", "is_accepted"),
    [
        ("rate  [0.6666666 2.]", True),
        ("rate [0.667 2.]", False),
        ("rate [-0.6666667 2.]", False),
        ("rate [0.6666667 nan]", False),
        ("scale [0.6666667 2.]", False),
    ],
)
def test_output_checker_accepts_only_rounding_differences(actual, is_accepted):
    assert NumericOutputChecker().check_output("rate [0.6666667 2. ]", actual, 0) == is_accepted


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_have_a_target(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path.read_text(encoding="utf-8")), anchor


def test_catalogue_page_is_current():
    expected = runpy.run_path(str(ROOT / "docs" / "catalogue.py"))["render_page"]()
    assert PAGES["docs/catalogue.md"] == expected, "Run `python docs/catalogue.py`."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("demo", "100,000 CONVERGED"),
        ("bayes", r"two biases: [1-9]"),
        ("maximum_entropy", r"(?s)CONVERGED.*#{15}\n.* #{,9}\n.*#{30}"),
        ("truncation", r"concentration +(2\.[7-9]|3\.[0-2])"),
        ("ridge", r"validation loss 1\.[0-4]\d*\n$"),
        ("classifiers", r"(?s)discriminant.*0\.9\d.*naive Bayes.*0\.9\d"),
        ("natural_gradient", r"2\.53 ± 0\.1[23]"),
    ],
)
def test_example_prints_the_expected_result(name, pattern, capsys):
    run_example(name)
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.slow
def test_studies_example_matches_the_exact_moments():
    namespace = run_example("studies")
    study, n = namespace["coin_study"], np.array([5, 20, 200])
    for name, pseudo_count in {"mle": 0, "map": 1, "posterior mean": 2}.items():
        expected = (0.21 * n + (0.4 * pseudo_count) ** 2) / (n + 2 * pseudo_count) ** 2
        stderr = study.stderr.mse[name]["probs"]
        assert np.all(np.abs(study.mse[name]["probs"] - expected) < 4 * stderr)
    study = namespace["variance_study"]
    for name, expected in {"mle": 3.2, "unbiased": 4}.items():
        stderr = study.stderr.mean[name]["variance"]
        assert abs(study.mean[name]["variance"] - expected) < 4 * stderr
