"""Write reference.md from the public docstrings and signatures: `python docs/reference.py`.

Signatures have no annotations, because each version of Python prints those differently.
"""

import annotationlib
import ast
import collections
import enum
import functools
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import expfam_jax as ef

INTRODUCTION = """\
# API reference

All names are attributes of `expfam_jax`, imported as `ef`. [The catalogue](catalogue.md) lists the
built-in families, such as `ef.Gamma`. `python docs/reference.py` generates this page from the
docstrings.
"""
# These have no leading underscore, but are not for users.
INTERNAL_MEMBERS = {"has_prior", "tree_flatten", "tree_unflatten"}
# Users construct these classes themselves, and get the others from functions.
CONSTRUCTED_CLASSES = (
    "Censored",
    "Family",
    "HiddenMarkovModel",
    "LinearGaussianModel",
    "Link",
    "Mixture",
)
OPERATOR_TITLES = {"__call__": "F{signature}", "__mul__": "p * q"}
# These docstring sections hold `name: description` entries, and the others hold prose.
LIST_SECTIONS = ("Args", "Attributes", "Raises", "Warns")
# A section is a title, followed by text on the same line or by indented lines.
SECTION = re.compile(
    rf"^({'|'.join(LIST_SECTIONS)}|Returns|Yields|Examples?|Notes?):(.*(?:\n+ +\S.*)*)", re.M
)
ENTRY_NAME = re.compile(r"^([\w*.]+(?:, [\w*.]+)*):")


def get_docstring(value):
    """Return the docstring, or "" if `dataclass` generated it from the fields."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def escape_prose(text):
    """Escape Markdown's special characters outside backticks, and link the manual's pages."""
    parts = re.split(r"(`[^`]*`)", text)
    for i in range(0, len(parts), 2):
        escaped = re.sub(r"[*|]|<(?=[a-zA-Z/])", r"\\\g<0>", parts[i])
        parts[i] = re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", escaped)
    return "".join(parts)


def normalize_section(body):
    first_line, _, other_lines = body.partition("\n")
    return f"{first_line.strip()}\n{textwrap.dedent(other_lines)}".strip()


def split_entries(body):
    """Return each entry of a list section on one line."""
    return [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", normalize_section(body))]


def render_entries(entries):
    return "\n".join(f"- {escape_prose(ENTRY_NAME.sub(r'`\1`:', entry))}" for entry in entries)


def render_paragraphs(text):
    for block in filter(None, re.split(r"\n\n+", text.strip("\n"))):
        if block.lstrip().startswith(">>>"):
            yield f"```pycon\n{textwrap.dedent(block)}\n```"
        elif block.startswith("    "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        else:
            yield escape_prose(block)


def render_docstring(text, omitted_section=None):
    """Yield the Markdown blocks of a Google-style docstring."""
    introduction, *parts = SECTION.split(text)
    yield from render_paragraphs(introduction)
    for title, body, following_text in itertools.batched(parts, 3, strict=True):
        if title != omitted_section:
            yield f"**{title.replace('Args', 'Arguments')}**"
            if title in LIST_SECTIONS:
                yield render_entries(split_entries(body))
            else:
                yield from render_paragraphs(normalize_section(body))
        yield from render_paragraphs(following_text)


class DefaultValue:
    """Prints a parameter's default as a user would write it."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        for name, value in get_exports(ef.support).items():
            if is_support(value) and value.description == getattr(self.value, "description", None):
                return f"ef.support.{name}"
        if isinstance(self.value, str):
            return f'"{self.value}"'
        return repr(self.value) if isinstance(self.value, int | float | tuple | None) else "..."


def format_signature(function):
    # Annotations may name types that are imported only for type checking.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else DefaultValue(p.default)
        )
        for p in signature.parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def render_call(name, function):
    lines = textwrap.wrap(name + format_signature(function), 96, subsequent_indent="    ")
    return "```text\n" + "\n".join(lines) + "\n```"


def render_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def list_bases(cls):
    """Return `cls` and its base classes from the same package, in method resolution order."""
    package = cls.__module__.partition(".")[0]
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]


@functools.cache
def read_field_docstrings(cls):
    """Return, for each assignment in the class body, the string that follows it or ""."""
    body = ast.parse(inspect.getsource(cls)).body[0].body
    return {
        (node.target if isinstance(node, ast.AnnAssign) else node.targets[0]).id: (
            inspect.cleandoc(next_node.value.value) if isinstance(next_node, ast.Expr) else ""
        )
        for node, next_node in itertools.pairwise([*body, None])
        if isinstance(node, ast.Assign | ast.AnnAssign)
    }


def list_members(cls):
    """Return the names of the operators and public members, including inherited ones."""
    names = {n for base in list_bases(cls) for n in (*vars(base), *read_field_docstrings(base))}
    operators = [name for name in OPERATOR_TITLES if name in names]
    names -= INTERNAL_MEMBERS
    return operators + sorted(name for name in names if not name.startswith("_"))


def is_method(member):
    return callable(member) or isinstance(member, classmethod)


def find_member_docstring(cls, name):
    """Return the docstring from the first class in the resolution order that has one."""
    for base in list_bases(cls):
        member = vars(base).get(name)
        if is_method(member) or isinstance(member, property | functools.cached_property):
            text = get_docstring(member)
        else:
            text = read_field_docstrings(base).get(name)
        if text:
            return text
    return ""


def collect_attributes(cls):
    """Return the entries of the `Attributes:` sections of `cls` and its bases, by their names."""
    attributes = {}
    for base in list_bases(cls):
        for title, body in SECTION.findall(get_docstring(base)):
            if title == "Attributes":
                for entry in split_entries(body):
                    attributes.setdefault(entry.partition(":")[0], entry)
    return {names: entry for names, entry in attributes.items() if not names.startswith("_")}


def render_members(cls):
    """Yield the attributes, the members that have docstrings, and the names of the others."""
    attributes, entries, undocumented = collect_attributes(cls), [], []
    described_names = {name for names in attributes for name in names.split(", ")}
    described_names |= {*re.findall(r"^    (\w+):", get_docstring(cls), re.MULTILINE)}
    for name in list_members(cls):
        title = name
        if is_method(inspect.getattr_static(cls, name, None)):
            template = OPERATOR_TITLES.get(name, name + "{signature}")
            title = template.format(signature=format_signature(getattr(cls, name)))
        if text := find_member_docstring(cls, name):
            body = textwrap.indent("\n\n".join(render_docstring(text)), "  ").lstrip()
            entries.append(f"- `{title}`: {body}")
        elif name not in described_names:
            undocumented.append(f"`{title}`")
    if attributes:
        yield "**Attributes**"
        yield render_entries(attributes.values())
    if entries:
        yield "**Members**"
        yield "\n".join(entries)
    if undocumented:
        yield f"It {'also ' if entries or attributes else ''}has {', '.join(undocumented)}."


def render_module(name, module, level):
    exports = get_exports(module)
    supports = {member: value for member, value in exports.items() if is_support(value)}
    if supports:
        rows = [[f"`{n}`", escape_prose(value.description)] for n, value in supports.items()]
        yield render_table(["Name", "Set"], rows)
    for member, value in exports.items():
        if member not in supports:
            yield from render_export(f"{name}.{member}", value, level + 1)


def render_export(name, value, level):
    is_nested = name.count(".") > 1
    has_members = inspect.isclass(value) and not is_nested
    yield f"{'#' * level} `{name}`"
    if not inspect.ismodule(value) and (not has_members or value.__name__ in CONSTRUCTED_CLASSES):
        yield render_call(name, value)
    yield from render_docstring(get_docstring(value), "Attributes" if has_members else None)
    if inspect.ismodule(value):
        yield from render_module(name, value, level)
    elif isinstance(value, enum.EnumType):
        meanings = read_field_docstrings(value)
        rows = [[f"`{m.name}`", str(m.value), escape_prose(meanings[m.name])] for m in value]
        yield render_table(["Name", "Code", "Meaning"], rows)
    elif has_members:
        yield from render_members(value)


def is_support(value):
    return not inspect.isclass(value) and hasattr(value, "description")


def get_exports(module):
    """Return `__all__`, or else the public names whose values come from the package."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", "").startswith("expfam_jax")
    ]
    return {name: getattr(module, name) for name in sorted(names)}


def group_exports():
    groups = {"Functions": {}, "Classes": {}, "Modules": {}}
    for name, value in get_exports(ef).items():
        if not isinstance(value, ef.Family):
            title = "Classes" if inspect.isclass(value) else "Functions"
            groups["Modules" if inspect.ismodule(value) else title][name] = value
    return groups


def render_page():
    index, blocks, anchor_counts = [], [], collections.Counter()
    for title, exports in group_exports().items():
        links = []
        blocks.append(f"## {title}")
        for name, value in exports.items():
            # `ef.fit` and `ef.Fit` have the same anchor, so Markdown numbers the second one.
            anchor = f"ef{name.lower()}"
            suffix = f"-{anchor_counts[anchor]}" if anchor_counts[anchor] else ""
            anchor_counts[anchor] += 1
            links.append(f"[`{name}`](#{anchor}{suffix})")
            blocks.extend(render_export(f"ef.{name}", value, 3))
        index.append([title, ", ".join(links)])
    index_table = render_table(["Kind", "Names"], index)
    return "\n\n".join([INTRODUCTION.rstrip(), index_table, *blocks]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page(), encoding="utf-8")
