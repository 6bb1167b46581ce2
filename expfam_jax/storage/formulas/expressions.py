"""A factor's expression as a JSON tree of columns, values, operators and calls.

The file holds no source code. Reading assembles a syntax tree from these few kinds of node, in
which every column, value and function is an alias, and every attribute is in `ATTRIBUTES`.
"""

import ast
import itertools
import keyword
from typing import Any, NoReturn

from ...data.formulas.expressions import Expression
from ..archive import Node
from ..codec import LoadError, Reader, Writer, look_up
from ..values import UnsupportedValueError, read_value, write_value
from .builtins import ATTRIBUTES, BUILTINS

_BINARY_OPERATORS: dict[str, Any] = {
    "+": ast.Add,
    "-": ast.Sub,
    "*": ast.Mult,
    "/": ast.Div,
    "//": ast.FloorDiv,
    "%": ast.Mod,
    "**": ast.Pow,
    "@": ast.MatMult,
    "&": ast.BitAnd,
    "|": ast.BitOr,
    "^": ast.BitXor,
    "<<": ast.LShift,
    ">>": ast.RShift,
}
_COMPARISONS: dict[str, Any] = {
    "==": ast.Eq,
    "!=": ast.NotEq,
    "<": ast.Lt,
    "<=": ast.LtE,
    ">": ast.Gt,
    ">=": ast.GtE,
}
_UNARY_OPERATORS: dict[str, Any] = {"+": ast.UAdd, "-": ast.USub, "~": ast.Invert}
_SYMBOLS = {
    cls: symbol
    for table in (_BINARY_OPERATORS, _COMPARISONS, _UNARY_OPERATORS)
    for symbol, cls in table.items()
}
_SEQUENCES: dict[str, Any] = {"list": ast.List, "tuple": ast.Tuple, "set": ast.Set}
# The functions with which an `Expression` converts its operands.
_CASTS = {
    "wide": "_cast_to_wide",
    "number": "_as_number",
    "real": "_as_real",
    "argument": "_as_argument",
}
_CAST_NAMES = {function: name for name, function in _CASTS.items()}


def write_expression(expression: Expression, writer: Writer) -> Node:
    return _Encoder(expression, writer).encode_node(ast.parse(expression.code, mode="eval").body)


class _Encoder:
    def __init__(self, expression: Expression, writer: Writer) -> None:
        self.expression, self.writer = expression, writer

    def encode_node(self, node: ast.expr | None) -> Node:
        if node is None:
            return None
        if (name := self._get_global_name(node)) is not None:
            return {"type": "builtin" if name in BUILTINS else "supplied", "name": name}
        encode = self.encode_node
        match node:
            case ast.Name(alias):
                return self._encode_alias(alias)
            case ast.Constant(value):
                return {"type": "value", "value": write_value(value, self.writer)}
            case ast.Call(ast.Name(function), [operand]) if function in _CAST_NAMES:
                return {"type": "cast", "to": _CAST_NAMES[function], "operand": encode(operand)}
            case ast.Call(ast.Name("_call")):
                return self._encode_call(node)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _SYMBOLS
            ):
                operands = [encode(left), encode(right)]
                return {"type": "operator", "symbol": _SYMBOLS[type(op)], "operands": operands}
            case ast.UnaryOp(unary, operand) if type(unary) in _SYMBOLS:
                operands = [encode(operand)]
                return {"type": "operator", "symbol": _SYMBOLS[type(unary)], "operands": operands}
            case ast.Attribute(owner, attribute):
                if attribute not in ATTRIBUTES:
                    self._raise_unsupported(f"the attribute .{attribute}")
                return {"type": "attribute", "owner": encode(owner), "name": attribute}
            case ast.Subscript(owner, index):
                return {"type": "subscript", "owner": encode(owner), "index": encode(index)}
            case ast.Slice(start, stop, step):
                return {"type": "slice", "items": [*map(encode, (start, stop, step))]}
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return {"type": type(node).__name__.lower(), "items": [*map(encode, items)]}
            case ast.Dict(keys, values) if None not in keys:
                return {
                    "type": "dict",
                    "keys": [*map(encode, keys)],
                    "items": [*map(encode, values)],
                }
        self._raise_unsupported(f"Python's {type(node).__name__} syntax")

    def _raise_unsupported(self, construct: str) -> NoReturn:
        raise ValueError(
            f"ef.save cannot store the term {self.expression.text}, which uses {construct}. Move "
            "that code into a function that the formula calls, and pass the function to ef.load."
        )

    def _get_global_name(self, node: ast.expr) -> str | None:
        """Return a name such as "np.log", unless `node` reads an alias."""
        match node:
            case ast.Name(name):
                tables = self.expression.columns, self.expression.constants, self.expression.lags
                return None if any(name in table for table in tables) else name
            case ast.Attribute(owner, attribute):
                prefix = self._get_global_name(owner)
                return prefix and f"{prefix}.{attribute}"
            case ast.Call(ast.Name(function), [operand]) if function in _CAST_NAMES:
                return self._get_global_name(operand)
        return None

    def _encode_alias(self, alias: str) -> Node:
        expression = self.expression
        if alias in expression.columns:
            as_labels = alias in expression.label_aliases
            return {"type": "column", "name": expression.columns[alias], "as_labels": as_labels}
        if alias in expression.lags:
            lag = write_expression(expression.lags[alias], self.writer)
            return {"type": "all_rows", "operand": lag}
        try:
            return {"type": "value", "value": write_value(expression.constants[alias], self.writer)}
        except UnsupportedValueError:
            return {"type": "supplied", "name": expression.constant_names[alias]}

    def _encode_call(self, node: Any) -> Node:
        key, is_exact, function, *arguments = node.args
        keywords = {entry.arg: entry.value for entry in node.keywords}
        if None in keywords:
            self._raise_unsupported("** in a call")
        if self._get_global_name(function) == "C" and arguments:
            # The factor's stored levels and coding replace the other arguments.
            arguments, keywords = arguments[:1], {}
        result = {
            "type": "call",
            "function": self.encode_node(function),
            "arguments": [*map(self.encode_node, arguments)],
            "keywords": {name: self.encode_node(value) for name, value in keywords.items()},
            "keeps_integers": is_exact.value,
        }
        if key.value in self.expression.state:
            result["state"] = write_value(self.expression.state[key.value], self.writer)
        return result


def read_expression(text: str, node: Node, reader: Reader) -> Expression:
    decoder = _Decoder(text, reader)
    code = ast.unparse(decoder.decode_node(node))
    return Expression(
        text,
        code,
        decoder.columns,
        frozenset(decoder.label_aliases),
        decoder.constants,
        decoder.lags,
        decoder.constant_names,
        decoder.state,
    )


class _Decoder:
    def __init__(self, text: str, reader: Reader) -> None:
        self.text, self.reader, self._indices = text, reader, itertools.count(1)
        self.columns: dict[str, str] = {}
        self.label_aliases: set[str] = set()
        self.constants: dict[str, object] = {}
        self.constant_names: dict[str, str] = {}
        self.lags: dict[str, Expression] = {}
        self.state: dict[int, object] = {}

    def _add_alias[T](self, table: dict[str, T], value: T) -> ast.Name:
        table[alias := f"_v{next(self._indices)}"] = value
        return ast.Name(alias)

    def decode_node(self, node: Node) -> Any:
        decode = self.decode_node
        match node["type"]:
            case "column":
                alias = self._add_alias(self.columns, node["name"])
                self.label_aliases.update([alias.id] if node["as_labels"] else [])
                return alias
            case "value":
                return self._add_alias(self.constants, read_value(node["value"], self.reader))
            case "builtin":
                look_up(BUILTINS, node["name"], "built-in function")
                return ast.parse(node["name"], mode="eval").body
            case "supplied":
                return self._decode_supplied(node["name"])
            case "all_rows":
                lag = read_expression(self.text, node["operand"], self.reader)
                return self._add_alias(self.lags, lag)
            case "cast":
                function = ast.Name(look_up(_CASTS, node["to"], "cast"))
                return ast.Call(function, [decode(node["operand"])])
            case "call":
                return self._decode_call(node)
            case "operator":
                return _apply_operator(node["symbol"], *map(decode, node["operands"]))
            case "attribute":
                name = look_up({name: name for name in ATTRIBUTES}, node["name"], "attribute")
                return ast.Attribute(decode(node["owner"]), name)
            case "subscript":
                return ast.Subscript(decode(node["owner"]), decode(node["index"]))
            case "slice":
                return ast.Slice(
                    *(None if item is None else decode(item) for item in node["items"])
                )
            case "dict":
                return ast.Dict([*map(decode, node["keys"])], [*map(decode, node["items"])])
        return look_up(_SEQUENCES, node["type"], "expression")([*map(decode, node["items"])])

    def _decode_supplied(self, name: str) -> ast.Name:
        if name not in self.reader.functions:
            raise LoadError(
                f"The term {self.text} uses {name}, which a file cannot hold. Pass it, as in "
                f"ef.load(path, functions={{{name!r}: {name}}})."
            )
        alias = self._add_alias(self.constants, self.reader.functions[name])
        self.constant_names[alias.id] = name
        return alias

    def _decode_call(self, node: Node) -> ast.Call:
        key = None
        if "state" in node:
            self.state[key := next(self._indices)] = read_value(node["state"], self.reader)
        for name in node["keywords"]:
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"a call has the keyword {name!r}")
        header = [ast.Constant(key), ast.Constant(bool(node["keeps_integers"]))]
        arguments = map(self.decode_node, [node["function"], *node["arguments"]])
        keywords = [ast.keyword(n, self.decode_node(v)) for n, v in node["keywords"].items()]
        return ast.Call(ast.Name("_call"), [*header, *arguments], keywords)


def _apply_operator(symbol: str, left: ast.expr, right: ast.expr | None = None) -> ast.expr:
    if right is None:
        return ast.UnaryOp(look_up(_UNARY_OPERATORS, symbol, "operator")(), left)
    if symbol in _COMPARISONS:
        return ast.Compare(left, [_COMPARISONS[symbol]()], [right])
    return ast.BinOp(left, look_up(_BINARY_OPERATORS, symbol, "operator")(), right)
