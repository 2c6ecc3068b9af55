from taktio.core.fiber cimport Pause


cdef class Token(Pause):
    cdef readonly object op, value, error, cancellation
    cdef public object owner, job
    cdef readonly bint settled
    cdef public bint repeats
    cdef Py_ssize_t index

    cpdef _bind(self, op)
    cpdef settle(self, value, error)
    cpdef interrupt(self, cancellation)
    cpdef outcome(self)
    cdef _take_back(self)
    cpdef _wake(self)
    cpdef _resume(self)
    cpdef _postpone(self)
    cpdef _progress(self, value, error)
    cpdef wait(self)
