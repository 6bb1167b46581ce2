"""The names and the formula by which a regression reads new rows."""

from ..inputs.conversion import import_optional
from ..models.regression.columns import Columns
from .archive import Node
from .codec import Reader, Writer
from .labels import read_names, write_names
from .values import read_value, write_value
lazy from .formulas.terms import read_formula, write_formula


def write_columns(columns: Columns, writer: Writer) -> Node:
    """The labels of the fitted rows are omitted."""
    selection = None
    if columns.selection is not None:
        source, indices = columns.selection
        selection = {"columns": write_columns(source, writer), "indices": indices}
    return {
        "names": [write_value(name, writer) for name in columns.names],
        "from_frame": columns.from_frame,
        "formula": columns.formula and write_formula(columns.formula, writer),
        "has_offset": columns.has_offset,
        "offset": columns.offset,
        "responses": write_names(columns.response_names, writer),
        "frame_axis": columns.frame_axis,
        "row_params": columns.row_parameters,
        "selection": selection,
    }


def read_columns(node: Node, reader: Reader) -> Columns:
    formula, selection = None, node["selection"]
    if node["formula"] is not None:
        import_optional("formulaic", "formulas")
        formula = read_formula(node["formula"], reader)
    return Columns(
        names=tuple(read_value(name, reader) for name in node["names"]),
        from_frame=node["from_frame"],
        formula=formula,
        offset=node["offset"],
        has_offset=node["has_offset"],
        response_names=read_names(node["responses"], reader),
        frame_axis=node["frame_axis"],
        row_parameters=tuple(node["row_params"]),
        selection=selection
        and (read_columns(selection["columns"], reader), tuple(selection["indices"])),
    )
