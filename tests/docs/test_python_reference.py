"""docs/python.md states every public call's signature, and every result's fields."""

import dataclasses
import re

import pytest
from docs.manual import ROOT, extract_prose
from public_api import list_public_calls, list_result_types

import edgefsl

REFERENCE = extract_prose(ROOT / "docs/python.md")
# The page omits the class of a recognizer's methods, except for `open`.
SIGNATURES = {
    re.sub(r"^Recognizer\.(?!open$)", "", name): str(signature).replace("'", '"')
    for name, signature in list_public_calls().items()
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_call_is_documented_with_its_signature(name):
    assert re.findall(rf"`{re.escape(name)}(\([^`]*\))`", REFERENCE)[:1] == [SIGNATURES[name]]


def test_each_documented_call_exists():
    first_cells = " ".join(re.findall(r"^\| (`[^|]+) \|", REFERENCE, re.M))
    assert set(re.findall(r"`([\w.]+)\(", first_cells)) <= SIGNATURES.keys()


@pytest.mark.parametrize(("name", "result_type"), list_result_types().items())
def test_each_result_type_is_documented_with_its_fields(name, result_type):
    """A type has a table of its own, or one row. Inherited fields are documented with the base class."""
    own_table = re.search(rf"^\| `{name}` \| \|\n((?:\|.*\n)+)", REFERENCE, re.M)
    text = (own_table or re.search(rf"^\| `{name}` \|(.+)", REFERENCE, re.M))[1]
    inherited_fields = getattr(result_type.__base__, "__dataclass_fields__", {})
    fields = {field.name for field in dataclasses.fields(result_type)} - inherited_fields.keys()
    assert fields <= set(re.findall(r"`(\w+)`", text))
    if own_table:
        documented_names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| ([^|]+) \|", text, re.M)))
        assert set(documented_names) <= fields | set(dir(result_type))


def test_each_error_is_documented():
    assert [name for name in edgefsl.__all__ if name.endswith("Error") and f"{name}`" not in REFERENCE] == []
