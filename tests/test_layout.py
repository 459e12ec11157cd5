import ast
import subprocess
import sys
from pathlib import Path

import pytest

import aquaserve

ROOT = Path(aquaserve.__file__).parent
MAY_IMPORT = {
    "cli": {"bench", "replicas", "server", "moe", "calibration", "engine", "models", "kv_cache", "kernels"},
    "bench": set(),
    "replicas": {"server", "engine", "models"},
    "server": {"engine", "models"},
    "moe": {"calibration", "engine", "models", "kernels"},
    "calibration": {"engine", "models", "kv_cache", "kernels"},
    "engine": {"models", "kv_cache", "kernels"},
    "models": {"kernels"},
    "kv_cache": {"kernels"},
    "kernels": set(),
}


def packages_imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("aquaserve."))


def test_imports_run_one_way():
    assert {folder.parent.name for folder in ROOT.glob("*/__init__.py")} == set(MAY_IMPORT)
    for package, allowed in MAY_IMPORT.items():
        for file in (ROOT / package).rglob("*.py"):
            assert set(packages_imported(file)) & set(MAY_IMPORT) <= allowed | {package}, file


@pytest.mark.parametrize(
    ("module", "absent"),
    [("cli.main", "torch"), ("engine.scheduler", "torch"), ("calibration.calibrate", "fastapi")],
)
def test_a_module_stays_clear_of_a_heavy_import(module, absent):
    script = f"import sys, aquaserve.{module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT.parent, text=True).strip() == "False"
