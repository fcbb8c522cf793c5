#!/usr/bin/env bash
# Runs the kernel tests and the fuzzers on AVX2 kernels built with AddressSanitizer and UBSan. Needs a built tree.
set -euo pipefail
out=build/sanitized; rm -rf $out; mkdir -p $out; cp -rL build/tree/ggufsmith $out
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
for package in quant runtime/backends/cpu; do
    rm $out/ggufsmith/$package/_kernels_*.so
    gcc -shared -fPIC -O1 -g -w -fsanitize=address,undefined -fno-sanitize-recover=all -mavx2 -mfma -mf16c \
        -ffp-contract=off -fno-strict-aliasing -I"$include" -Iggufsmith/core \
        build/c/build/kernels/${package%%/*}_avx2.c -o $out/ggufsmith/$package/_kernels_avx2.so
done
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
    GGUFSMITH_ISA=avx2 PYTHONPATH=$out pytest -q --capture=sys -k 'avx2 or fuzz or source_s_logits' \
    tests/runtime/test_{kernels,generation}.py tests/quant/test_{codec,gptq}.py tests/test_fuzz.py
