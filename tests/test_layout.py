"""The package's shape: imports run one way, and every module and class says what it is for."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import aquaserve

ROOT = Path(aquaserve.__file__).parent
# Each may import those after it. docs/architecture.md lists them in the same order.
ORDER = [
    *("__main__", "__init__", "cli", "llm", "replicas", "server", "evaluation", "frontend", "moe", "calibration"),
    *(
        "engine",
        "scheduler",
        "worker",
        "models",
        "kv_cache",
        "kernels",
        "parallel",
        "tokenizer",
        "config",
        "bench",
        "system",
    ),
]
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_text()) for file in ROOT.rglob("*.py")
}


def imports_of(module):
    """Also those inside functions, and those that only a type checker sees."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, *parts in (name.split(".") for name in names):
            if package == "aquaserve":
                paths = (
                    ".".join(parts[:end] + last) for end in range(len(parts), -1, -1) for last in ([], ["__init__"])
                )
                yield next(path for path in paths if path in TREES)


IMPORTS = {module: set(imports_of(module)) for module in TREES}


def folder(module):
    return module.partition(".")[0]


def test_every_module_imports_only_from_its_own_folder_and_those_below_it():
    assert set(map(folder, TREES)) == set(ORDER)
    rank = {module: ORDER.index(folder(module)) for module in TREES}
    assert [
        (module, other) for module, others in IMPORTS.items() for other in others if rank[other] < rank[module]
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(TREES)


def test_the_load_tester_stands_apart_from_the_server():
    assert {folder(other) for module in TREES if folder(module) == "bench" for other in IMPORTS[module]} == {
        "bench",
        "system",
    }
    assert {folder(module) for module in TREES if "bench" in map(folder, IMPORTS[module])} == {"bench", "cli"}


def test_what_all_dialects_share_imports_none_of_them():
    shared = [module for module in TREES if module.startswith("server.http.")]
    assert [other for module in shared for other in IMPORTS[module] if other.startswith("server.openai")] == []


def test_every_module_and_every_class_has_a_docstring():
    bare = [module for module, tree in TREES.items() if not ast.get_docstring(tree) and module != "__main__"]
    classes = [
        (module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    ]
    assert bare + [f"{module}.{node.name}" for module, node in classes if not ast.get_docstring(node)] == []


def test_the_architecture_page_has_every_folder_in_order(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "architecture.md").read_text()
    places = [page.index(f"\n| `{name}") for name in ORDER if not name.startswith("_")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("module", "absent"),
    [("cli.main", "torch"), ("scheduler.scheduler", "torch"), ("calibration.calibrate", "fastapi")],
)
def test_a_module_stays_clear_of_a_heavy_import(module, absent):
    script = f"import sys, aquaserve.{module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT.parent, text=True).strip() == "False"
