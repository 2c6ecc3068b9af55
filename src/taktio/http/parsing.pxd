cimport cython

from taktio.core.inline cimport compiled


cdef long long _ENDLESS
cdef dict _names
cdef int _UNCHUNKED, _SIZE_LINE, _END_OF_CHUNK, _TRAILERS

@cython.final
cdef class EventParser:
    cdef readonly object oldest, retry
    cdef object _later
    cdef double _limit
    cdef Py_ssize_t _size
    cdef bytearray _partial
    cdef bint _after_cr, _first, _whole_line, _last_was_done
    cdef list _data
    cdef str _name, _id

    cpdef feed(self, bytes data)
    @cython.locals(end=Py_ssize_t, line=bytes)
    cdef feed_part(self, bytes data, Py_ssize_t start, Py_ssize_t size)
    cpdef pop(self)
    cdef bytes _with_plain_line_ends(self, data)
    cpdef bint says_done(self) except -1
    cdef _dispatch(self, str text)
    cdef _take(self, bytes line)
    cdef _check(self, Py_ssize_t more)

@cython.final
cdef class ResponseParser:
    cdef readonly int status
    cdef readonly bytes head
    cdef readonly long long length, received
    cdef readonly bint encoded, done, reusable
    cdef public object error
    cdef list chunks
    cdef readonly EventParser events
    cdef bint _bodiless
    cdef bytes _partial
    cdef long long _overhead, _left
    cdef int _line

    cpdef feed(self, bytes data)
    cpdef bint ended(self) noexcept
    cpdef bint has_output(self) except -1
    cpdef bytes take(self)
    cpdef bint ends_with_connection(self) noexcept
    @cython.locals(end=Py_ssize_t)
    cdef bytes _feed_head(self, bytes data)
    @cython.locals(status=int, closes=bint, name=bytes, lines=list, line=bytes, value=bytes,
                   index=Py_ssize_t, colon=Py_ssize_t)
    cdef _parse_head(self, bytes head)
    cdef _note_length(self, value)
    @cython.locals(start=Py_ssize_t, size=Py_ssize_t, end=Py_ssize_t)
    cdef _feed_body(self, bytes data)
    @cython.locals(blank=bint)
    cdef _take_line(self, bytes data, Py_ssize_t start, Py_ssize_t end)
    cdef _hold(self, bytes data, what)
    cdef _end(self)

@cython.locals(index=Py_ssize_t, line=bytes)
cdef bint _is_irregular(bytes head, list lines) except -1
cdef Py_ssize_t _find(bytes data, int byte, Py_ssize_t start, Py_ssize_t end) except -2
@cython.locals(colon=Py_ssize_t)
cdef Py_ssize_t _colon_in(bytes line) except -1
cdef bytes _learn(name)
cdef _check_start(data)
@cython.locals(size=cython.longlong, at=Py_ssize_t, byte=int)
cdef long long _chunk_size(bytes data, Py_ssize_t start, Py_ssize_t end) except -1
@cython.locals(lines=list, line=bytes, index=Py_ssize_t, colon=Py_ssize_t)
cpdef list header_fields(bytes head)
