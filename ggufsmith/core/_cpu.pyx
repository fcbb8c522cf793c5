from ggufsmith.core.simd cimport cpu_has_avx2, cpu_has_avx512


def supported():
    """The instruction sets that this processor runs, best first."""
    return ["avx512"] * bool(cpu_has_avx512()) + ["avx2"] * bool(cpu_has_avx2()) + ["portable"]
