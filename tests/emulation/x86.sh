#!/usr/bin/env bash
# Tests the AVX-512, VNNI and AMX kernels on AVX2. Needs a built tree and Debian's libsimde-dev.
set -euo pipefail
out=build/emulated; mkdir -p $out/{quant,runtime}
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
build() {
    gcc -shared -fPIC -O1 -w -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing "${@:3}" -I"$include" \
        -Iggufsmith/core -include tests/emulation/x86.h "build/c/build/kernels/$1_$2.c" -o "$out/$1/_kernels_$2.so"
}
build quant avx512 -DEMULATE_512
build runtime avx512 -DEMULATE_512
build runtime avxvnni -DEMULATE_VNNI
build runtime avx512vnni -DEMULATE_512 -DEMULATE_VNNI
build runtime amx -DEMULATE_512 -DEMULATE_VNNI -DEMULATE_AMX
EMULATED_KERNELS=$out pytest -q --noconftest -p instruction_sets tests/runtime/test_kernels.py
EMULATED_KERNELS=$out pytest -q --noconftest -p instruction_sets tests/quant/test_{codec,gptq}.py -k 'avx512 and not vnni'
