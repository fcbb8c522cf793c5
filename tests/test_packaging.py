import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("ggufsmith", "convertor", "quant", "runtime", "data")


def test_the_source_distribution_holds_every_source(tmp_path):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__", "*.md"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    setup = (
        (ROOT / "setup.py").read_text().replace("from Cython.Build import cythonize", "cythonize = lambda *_, **__: []")
    )
    (tmp_path / "setup.py").write_text(setup)
    subprocess.run([sys.executable, "setup.py", "-q", "egg_info"], cwd=tmp_path, check=True, capture_output=True)
    sources = {p.relative_to(tmp_path).as_posix() for name in FOLDERS for p in (tmp_path / name).rglob("*.*")}
    assert not sources - set((tmp_path / "ggufsmith.egg-info/SOURCES.txt").read_text().splitlines())
