"""The benchmarks are too slow to run here, but they must not lose track of the package."""

import ast
import pkgutil

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_what_they_import_from_cm_exists(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "cm":
            for alias in node.names:
                assert pkgutil.resolve_name(f"{node.module}.{alias.name}") is not None
