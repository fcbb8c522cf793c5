"""Compiles each kernel module once per instruction set."""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

ISA_FLAGS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    ISA_FLAGS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    ISA_FLAGS["avx512"] = [*ISA_FLAGS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    ISA_FLAGS["avxvnni"] = [*ISA_FLAGS["avx2"], "-mavxvnni"]
    ISA_FLAGS["avx512vnni"] = [*ISA_FLAGS["avx512"], "-mavx512vnni"]
    if platform.system() == "Linux":
        ISA_FLAGS["amx"] = [*ISA_FLAGS["avx512vnni"], "-mamx-tile", "-mamx-int8"]
elif platform.machine().lower() in ("aarch64", "arm64"):
    ISA_FLAGS["neon"] = ["-march=armv8.2-a+dotprod"]
BUILDS = [("runtime.backends.cpu", isa) for isa in ISA_FLAGS]
BUILDS += [("quant", isa) for isa in ISA_FLAGS if isa in ("portable", "avx2", "avx512")]  # they use no dot products

# The compiler may not fuse on its own: AVX2 and AVX-512 must give the same bytes.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-wrapv"]
FLAGS += ["-Wno-unused-but-set-variable"]  # each specialisation of a fused function leaves some
TREE = Path("build/tree")


def link_tree() -> None:
    """Mirror the installed package under build/, for cimports and type checks."""
    package = TREE / "ggufsmith"
    package.mkdir(parents=True, exist_ok=True)
    for link in package.iterdir():
        if link.is_symlink():
            link.unlink()
    for source in [*Path("ggufsmith").iterdir(), *map(Path, ["convertor", "data", "quant", "runtime"])]:
        if source.name != "__pycache__":
            (package / source.name).symlink_to(os.path.relpath(source, package))


def kernels(package: str, isa: str) -> Extension:
    """The package's `_kernels.pyx`, as the module `_kernels_<isa>`."""
    source = Path(f"build/kernels/{package.partition('.')[0]}_{isa}.pyx")
    text = f'include "ggufsmith/{package.replace(".", "/")}/_kernels.pyx"\n'
    if not source.exists() or source.read_text() != text:
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    return Extension(
        f"ggufsmith.{package}._kernels_{isa}",
        [str(source)],
        include_dirs=["ggufsmith/core"],
        depends=["ggufsmith/core/simd.h", "ggufsmith/core/dots.h"],
        extra_compile_args=FLAGS + ISA_FLAGS[isa],
    )


link_tree()
plain = [
    Extension("ggufsmith.core._cpu", ["ggufsmith/core/_cpu.pyx"], include_dirs=["ggufsmith/core"]),
    Extension("ggufsmith.quant._lapack", ["quant/_lapack.pyx"]),
]
setup(
    ext_modules=cythonize(
        plain + [kernels(package, isa) for package, isa in BUILDS],
        build_dir="build/c",
        include_path=[str(TREE)],
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "initializedcheck": False,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
