"""Converts records to JSON's types and back, with cattrs. Whatever is read is validated."""

from types import UnionType
from typing import Any, TypeVar

from cattrs import BaseConverter

from mlckit.records.findings import ElementMap, Finding
from mlckit.records.graph import Model
from mlckit.records.nest import Loop, Row

T = TypeVar("T")
_ROWS = {kind.__name__: kind for kind in Row.__subclasses__()}


def from_plain(data: Any, kind: type[T], converter: BaseConverter) -> T:
    """Build a `kind` from parsed JSON. Raises ValueError if the data has another form."""
    try:
        return converter.structure(data, kind)
    except Exception as error:  # cattrs passes on whatever a wrong form makes it raise
        raise ValueError(f"it is not a valid {kind.__name__}: {error!r}") from error


def new_converter() -> BaseConverter:
    """A converter that refuses a value of the wrong type, where cattrs alone would cast it."""
    converter = BaseConverter(detailed_validation=False)
    as_dict, from_dict = converter.unstructure_attrs_asdict, converter.structure_attrs_fromdict
    for kind in (bool, int, float, str, int | str):
        converter.register_structure_hook(kind, _require_type)
    # A nest mixes several kinds of row, so each row goes with the name of its class.
    converter.register_unstructure_hook(Row, lambda row: [type(row).__name__, as_dict(row)])
    converter.register_structure_hook(Row, lambda data, _: from_dict(data[1], _ROWS[data[0]]))
    indexes = Loop.__annotations__["indexes"]
    converter.register_unstructure_hook_func(
        lambda kind: kind == indexes, lambda pairs: {"set": sorted(pairs)}
    )
    converter.register_structure_hook_func(
        lambda kind: kind == indexes, lambda data, _: frozenset(map(tuple, data["set"]))
    )
    return converter


def _require_type(value: object, kind: type | UnionType) -> object:
    if not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"expected {kind}, but got {type(value).__name__}")
    return value


# In a stored file, a finding is its message, and a nest is its rows.
STORED = new_converter()
STORED.register_unstructure_hook(
    Finding, lambda f: {"kind": f.kind, "message": f.message, "map": STORED.unstructure(f.map)}
)
STORED.register_unstructure_hook(
    Model,
    lambda model: {
        "graphs": STORED.unstructure(model.graphs),
        "nests": {name: STORED.unstructure(nest.rows) for name, nest in model.nests.items()},
    },
)


def _stored_row(row: Row) -> list[Any]:
    fields = STORED.unstructure_attrs_asdict(row)
    fields.pop("is_copy", None)  # only a requirement reads it, and never from a stored nest
    return [type(row).__name__, fields]


STORED.register_unstructure_hook(Row, _stored_row)


@STORED.register_structure_hook
def _stored_finding(data: Any, _: object) -> Finding:
    picture = data["map"] and STORED.structure(data["map"], ElementMap)
    return Finding.from_text(data["kind"], data["message"], picture)


@STORED.register_structure_hook
def _stored_model(data: Any, _: object) -> Model:
    nests = {name: {"name": name, "rows": rows} for name, rows in data["nests"].items()}
    return STORED.structure_attrs_fromdict(data | {"nests": nests}, Model)
