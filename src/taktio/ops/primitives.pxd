cimport cython

from taktio.core.op cimport Primitive


cdef object _INT_MAX, _OFFSET_MAX, _SOCKET

cpdef checked_count(value, name, most)
cpdef int checked_fd(fd) except -2
cpdef checked_socket(sock)
cpdef bytes checked_bytes(data)

@cython.final
@cython.no_gc
cdef class Nop(Primitive):
    pass

@cython.no_gc
cdef class Read(Primitive):
    cdef readonly int fd
    cdef readonly Py_ssize_t size
    cdef readonly object offset
    cdef object _file

@cython.no_gc
cdef class Write(Primitive):
    cdef readonly int fd
    cdef readonly bytes data
    cdef readonly object offset

@cython.no_gc
cdef class Recv(Primitive):
    cdef readonly object sock
    cdef readonly Py_ssize_t size
    cdef object _file

@cython.no_gc
cdef class Send(Primitive):
    cdef readonly object sock
    cdef readonly bytes data

@cython.no_gc
cdef class Accept(Primitive):
    cdef readonly object sock

@cython.no_gc
cdef class Ready(Primitive):
    cdef readonly object target
    cdef readonly bint write

@cython.no_gc
cdef class Open(Primitive):
    cdef readonly str path
    cdef readonly int flags, mode

@cython.no_gc
cdef class Close(Primitive):
    cdef readonly object target

@cython.no_gc
cdef class Fsync(Primitive):
    cdef readonly int fd

cdef class Offload(Primitive):
    pass
