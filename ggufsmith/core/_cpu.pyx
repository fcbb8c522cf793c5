cdef extern from "cpu.h":
    bint cpu_has_avx2()
    bint cpu_has_avxvnni()
    bint cpu_has_avx512()
    bint cpu_has_avx512vnni()
    bint cpu_has_amx()
    bint cpu_has_neon_dot()


def supported():
    """The instruction sets that this processor runs, best first. AMX has never been timed, so it is not first."""
    present = {
        "avx512vnni": cpu_has_avx512vnni(),
        "amx": cpu_has_amx(),
        "avx512": cpu_has_avx512(),
        "avxvnni": cpu_has_avxvnni(),
        "avx2": cpu_has_avx2(),
        "neon": cpu_has_neon_dot(),
        "portable": True,
    }
    return [name for name, runs in present.items() if runs]
