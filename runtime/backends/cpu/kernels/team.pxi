# Threads that share one kernel call. A token's products take microseconds, so helpers spin and never sleep.
from ggufsmith.core.simd cimport atomic_add, atomic_get, atomic_replace, atomic_set, relax

ctypedef void (*Task)(const void* job, Py_ssize_t item) noexcept nogil


cdef struct Crew:
    Task task
    const void* job
    long size, count, unclaimed, done


cdef class Team:
    cdef Crew crew

    def __init__(self, int size):
        self.crew.size = size

    def help(self, long patience):
        """Take items until none has come for this many looks."""
        cdef long idle = 0
        with nogil:
            while idle < patience:
                idle = 0 if take_item(&self.crew) else idle + 1


cdef inline bint take_item(Crew* crew) noexcept nogil:
    """The job cannot change while an item of it is claimed, so it is read only after the claim."""
    cdef long left = atomic_get(&crew.unclaimed)
    if not left:
        relax()
        return False
    if atomic_replace(&crew.unclaimed, left, left - 1):
        crew.task(crew.job, crew.count - left)
        atomic_add(&crew.done, 1)
    return True


cdef inline Crew* crew_of(team) except? NULL:
    return NULL if team is None else &(<Team?>team).crew


cdef void share_out(Crew* crew, Task task, const void* job, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t item
    if not crew or count == 1:
        for item in range(count):
            task(job, item)
        return
    crew.task = task
    crew.job = job
    crew.count = count
    crew.done = 0
    atomic_set(&crew.unclaimed, count)
    while atomic_get(&crew.done) < count:
        take_item(crew)
