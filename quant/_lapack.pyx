"""LAPACK in place and without the GIL. A C-ordered upper triangle is Fortran's lower one."""

from scipy.linalg.cython_blas cimport sgemm, strmm
from scipy.linalg.cython_lapack cimport spotrf, strtri


def invert_root(float[:, ::1] h):
    """H = L Lᵀ becomes L⁻¹, in the lower triangle. Returns False if H is not positive definite."""
    cdef int n = h.shape[0], info
    with nogil:
        spotrf(b"U", &n, &h[0, 0], &n, &info)
        if not info:
            strtri(b"U", b"N", &n, &h[0, 0], &n, &info)
    return not info


def times_upper(float[:, ::1] x, const float[:, ::1] upper, bint transposed):
    """x becomes x @ upper, or x @ upper.T."""
    cdef int rows = x.shape[0], n = x.shape[1]
    cdef float one = 1
    cdef char how = b"T" if transposed else b"N"
    with nogil:
        strmm(b"L", b"L", &how, b"N", &n, &rows, &one, <float*>&upper[0, 0], &n, &x[0, 0], &n)


def subtract_product(float[:, ::1] x, const float[:, ::1] a, const float[:, ::1] b, int first):
    """x[:, first:] -= a @ b[:, first:]"""
    cdef int rows = x.shape[0], n = x.shape[1], columns = n - first, inner = b.shape[0], stride = a.shape[1]
    cdef float one = 1, minus_one = -1
    if columns > 0:
        with nogil:
            sgemm(
                b"N", b"N", &columns, &rows, &inner, &minus_one, <float*>&b[0, first], &n, <float*>&a[0, 0], &stride,
                &one, &x[0, first], &n,
            )
