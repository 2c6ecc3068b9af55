from taktio.core.scheduler cimport Handle


cdef class HostedTask(Handle):
    cdef public object program

    cpdef outcome(self)
