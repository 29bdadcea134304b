"""Rules for the package as a whole that no linter checks."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import launcher

PACKAGE = Path(launcher.__file__).parent


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("launcher", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("file", sorted(PACKAGE.glob("*/**/__init__.py")), ids=lambda file: file.parent.name)
def test_a_packages_init_only_exports(file):
    kinds = {type(statement) for statement in ast.parse(file.read_text()).body}
    assert kinds <= {ast.Expr, ast.ImportFrom, ast.Assign}


def test_a_supervisor_starts_without_the_libraries_that_most_jobs_do_not_need():
    code = "import sys, launcher.supervisor.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {
        "yaml",
        "click",
        "rich",
        "docker",
        "requests",
        "re2",
        "statistics",
        "matplotlib",
        "packaging",
        "optuna",
    }.isdisjoint(loaded)
