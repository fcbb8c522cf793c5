#!/usr/bin/env bash
# Tests the Arm kernels under qemu. Needs a built tree, Debian's qemu-user and gcc-aarch64-linux-gnu, and
# Debian's arm64 package lists (dpkg --add-architecture arm64; apt-get update).
set -euo pipefail
root=$PWD/build/arm; site=$root/site
if [ ! -d "$site" ]; then
    mkdir -p "$root"
    (cd "$root" && apt-get download {python3.11-minimal,libpython3.11-{minimal,stdlib,dev}}:arm64 \
        {libc6,libgcc-s1,libstdc++6,zlib1g,libexpat1,libffi8,libssl3,libbz2-1.0,liblzma5}:arm64 &&
        for package in *.deb; do dpkg -x "$package" .; done)
    pip install --quiet --target "$site" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --python-version 3.11 --only-binary :all: numpy scipy gguf psutil regex threadpoolctl pytest
fi
rm -rf "$site/ggufsmith"; cp -rL build/tree/ggufsmith "$site"; find "$site/ggufsmith" -name '*.so' -delete
build() {
    aarch64-linux-gnu-gcc -shared -fPIC -O2 -w -ffp-contract=off -fno-strict-aliasing "${@:3}" -Iggufsmith/core \
        -I"$root/usr/include" -I"$root/usr/include/python3.11" "build/c/$1.c" -o "$site/ggufsmith/$2.so"
}
build ggufsmith/core/_cpu core/_cpu
build quant/_lapack quant/_lapack
build build/kernels/quant_portable quant/_kernels_portable
build build/kernels/runtime_portable runtime/backends/cpu/_kernels_portable
sed s/_kernels_portable/_kernels_neon/g build/c/build/kernels/runtime_portable.c > build/c/runtime_neon.c
build runtime_neon runtime/backends/cpu/_kernels_neon -march=armv8.2-a+dotprod
PYTHONHOME=$root/usr PYTHONPATH=$site OPENBLAS_NUM_THREADS=1 qemu-aarch64 -cpu neoverse-n1 -L "$root" \
    "$root/usr/bin/python3.11" -P -m pytest -q --noconftest -p instruction_sets -k "not portable" \
    tests/runtime/test_kernels.py tests/quant/test_{codec,gptq}.py "$@"
