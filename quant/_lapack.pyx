"""LAPACK in place and without the GIL. A C-ordered lower triangle is Fortran's upper one."""

from scipy.linalg.cython_lapack cimport spotrf, strtri


def invert_root(float[:, ::1] h):
    """H = L Lᵀ becomes L⁻¹, in the lower triangle. Returns False if H is not positive definite."""
    cdef int n = h.shape[0], info
    with nogil:
        spotrf(b"U", &n, &h[0, 0], &n, &info)
        if not info:
            strtri(b"U", b"N", &n, &h[0, 0], &n, &info)
    return not info
