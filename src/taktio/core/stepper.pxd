cimport cython

from taktio.core.scheduler cimport Scheduler, Task
from taktio.core.token cimport Token


cdef class Stepper(Scheduler):
    cdef readonly Task main
    cdef bint _breaks_spins
    cdef dict _asked, _withdrawn

    @cython.locals(passes=Py_ssize_t)
    cpdef tuple run(self)
    cpdef bint must_yield(self) except -1
    cpdef begin(self, Token token)
