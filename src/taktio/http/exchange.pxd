cimport cython

from taktio.http.parsing cimport EventParser, ResponseParser
from taktio.http.receiving cimport Receiver


cdef Py_ssize_t _SMALL_REQUEST_BYTES

cdef class Exchange:
    cdef readonly object request, connection, phase
    cdef readonly ResponseParser parser
    cdef object _pool, _error
    cdef dict _settings
    cdef Receiver _connection
    cdef bint _waiting, _closed

    cdef _prepare(self, request)
    cdef _seconds(self, phase)
    cdef _end(self)
    cdef _stop_waiting(self)
    @cython.locals(parser=ResponseParser)
    cdef _settle(self)
    cdef _fail(self, error)
    cdef _release(self, bint keep)

cdef class EventIterator:
    cdef public Exchange _direct
