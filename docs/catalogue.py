"""Write catalogue.md from the source of each family: `python docs/catalogue.py`.

A cell shows the source expression of one function. If the function's docstring starts with a
formula in backticks, the cell shows that formula instead.
"""

import ast
import inspect
import re
from pathlib import Path

import expfam_jax as ef

INTRODUCTION = """\
# The catalogue

Each density is exp(⟨η, T(x)⟩ − A(η) + log h(x)). Parameters are listed in positional order, and
[Distributions](distributions.md#parameters) explains those that NumPyro lacks. η holds a shape α
instead of α − 1, so that a small α loses no precision. `python docs/catalogue.py` generates this
page from the source of each family.

- d is the length of a vector or the size of a square matrix, and K is the modified Bessel function.
- A family that is defined on a transformation y of x gives y in its second column. Its h has the
  additional factor |dy/dx|.
- A complex value represents its interleaved real and imaginary parts, and Σ is their covariance.
- κ, ν and Ψ are `mean_concentration`, `concentration` and `scale_matrix`. For a NormalInverseGamma
  or a NormalGamma, d is 1 and ν is twice `concentration`. Twice `rate` is Ψ for the first, and 1/Ψ
  for the second.
- For a Tweedie of power p and dispersion φ, α = (2 − p)/(p − 1),
  and z = (x/(p − 1))^α/((2 − p) φ^(1 + α)).

| Family | x | η | T(x) | log h(x) | A(η) |
|---|---|---|---|---|---|
"""
NOTATION = {
    r"(?:linalg\.)?invert_with_log_det\(([^()]*)\)\[0\]": r"inv(\1)",
    r"(?:linalg\.)?invert_with_log_det\(([^()]*)\)\[1\]": r"log_det(\1)",
    r"(?:linalg\.)?invert_with_log_det\(x\)\[::-1\]": "(log_det(x), inv(x))",
    r"2 \* [\w.]*triangular_log_det\([\w.]*cholesky\(x\)\)": "log_det(x)",
    r"\bextract_circular_part\b": "circular_part",
    r"jnp\.where\(\w > 0, (.*?)jnp\.where\(\w > 0, (\w), 1\.0\)(.*), 0\.0\)": r"\1\2\3",
    r"jnp\.where\(\w > 0, (.*?)jnp\.where\(\w > 0, (log\(\w\)), 0\.0\)(.*), 0\.0\)": r"\1\2\3",
    r"jnp\.where\(\([^()]*\) & \([^()]*\), 0\.0, (log\([^()]*\))\)": r"\1",
    r"jnp\.where\(x > 0, (.*?)jnp\.where\(x > 0, (.*), 0\.0\), -jnp\.inf\)": r"\1\2",
    r"values\['(\w+)'\]": r"\1",
    r"\b(jnp|math|linalg|wishart)\.": "",
    r"\bpi\b": "π",
    r"\b(len\(-?eta\[\d\]\)|dimension|num_parts)": "d",
    r"\beta\[0\]": "η₀",
    r"\beta\[1\]": "η₁",
    r"\beta\b": "η",
    r"\b_LOG_2\b": "log(2)",
    r" \*\* ": "^",
    " - -": " + ",
}


class DocstringFormula(Exception):
    """Carries the formula in a docstring, which replaces the whole cell."""


def find_function_node(function):
    code = function.__code__
    tree = ast.parse(Path(code.co_filename).read_text(encoding="utf-8"))
    line, column = next((p[0], p[2]) for p in reversed(list(code.co_positions())) if p[2])
    enclosing = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and (node.lineno, node.col_offset)
        <= (line, column)
        <= (node.end_lineno, node.end_col_offset)
    ]
    return enclosing[-1]


def build_expression(function, *arguments):
    """Return the function's result in terms of `arguments`, with its helpers inlined."""
    module = getattr(function, "__module__", None) or ""
    if not module.startswith("expfam_jax.families"):
        return ast.Call(ast.Name(function.__name__), list(arguments), [])
    if formula := re.match(r"`(.*?)`", function.__doc__ or ""):
        raise DocstringFormula(formula[1])
    node, closure = find_function_node(function), inspect.getclosurevars(function).nonlocals
    names = {name: ast.Constant(v) for name, v in closure.items() if isinstance(v, int | str)}
    names |= dict(zip((a.arg for a in node.args.args), arguments, strict=False))

    class Inline(ast.NodeTransformer):
        def visit_Name(self, node):
            return names.get(node.id, node)

        def visit_Call(self, node):
            helper = function.__globals__.get(getattr(node.func, "id", ""))
            node = self.generic_visit(node)
            is_family_helper = getattr(helper, "__module__", "").startswith("expfam_jax.families")
            return build_expression(helper, *node.args) if is_family_helper else node

    return Inline().visit(node.body if isinstance(node, ast.Lambda) else node.body[-1].value)


def format_cell(function, *arguments):
    try:
        text = ast.unparse(build_expression(function, *map(ast.Name, arguments)))
    except DocstringFormula as formula:
        return str(formula)
    for pattern, replacement in NOTATION.items():
        text = re.sub(pattern, replacement, text)
    return text


def format_row(name, spec):
    x, offset = "x", spec.offset
    support = spec.static_observed_support.description.removeprefix("the ")
    if spec.is_transformed:
        x, support = "y", f"{support}; y = `{format_cell(spec.variant.inverse, 'x')}`"
    base = [format_cell(spec.log_base_measure, x)] if spec.log_base_measure else []
    if offset is not None:
        base.append(f"⟨{format_cell(offset) if callable(offset) else offset}, T⟩")
    formulas = (
        format_cell(spec.to_natural),
        format_cell(spec.sufficient_statistic, x),
        " + ".join(base) or "0",
        format_cell(spec.log_partition, "eta"),
    )
    title = f"`{name}({', '.join(spec.parameters)})`"
    return f"| {title} | {support} | {' | '.join(f'`{text}`' for text in formulas)} |\n"


def render_page():
    families = {name: getattr(ef, name) for name in ef.__all__}
    rows = (
        format_row(name, f.spec)
        for name, f in families.items()
        if isinstance(f, ef.Family) and not f.spec.is_scale_mixture
    )
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page(), encoding="utf-8")
