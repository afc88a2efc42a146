"""Annotations must mean the same on every supported Python, since msgspec reads them."""

import ast
from pathlib import Path

import afterpod


def hidden_names(definition):
    """The names in a class's field types that one of its own fields or methods also has."""
    fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    own = {field.target.id for field in fields}
    own |= {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
    own.discard("type")  # `type: type[X]` is no decoded field, so nothing evaluates it
    used = (node for field in fields for node in ast.walk(field.annotation))
    return own & {node.id for node in used if isinstance(node, ast.Name)}


def test_no_field_hides_a_name_that_a_type_needs():
    """From Python 3.14 annotations are evaluated late, when the class's own names come first."""
    found = [
        f"{path.name}: {node.name}.{name}"
        for path in Path(afterpod.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
        for name in hidden_names(node)
    ]
    assert found == []
