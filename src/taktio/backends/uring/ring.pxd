ctypedef unsigned long long Tag

cdef class Ring:
    cdef readonly str name
    cdef public Py_ssize_t entries, multishot_recv_bytes
    cdef public bint can_wait, multishot_accept, more
    cdef public Tag tag
    cdef public int result

    cpdef nop(self, Tag tag)
    cpdef read(self, Tag tag, int fd, Py_ssize_t size, long long offset)
    cpdef recv(self, Tag tag, int fd, Py_ssize_t size)
    cpdef bytes received(self, buffer, Py_ssize_t count)
    cpdef bint recv_many(self, Tag tag, int fd) except -1
    cpdef send(self, Tag tag, int fd, bytes data, Py_ssize_t start)
    cpdef send_now(self, Tag tag, int fd, size_t address, Py_ssize_t size)
    cpdef accept(self, Tag tag, int fd, bint many)
    cpdef poll(self, Tag tag, int fd, bint writable)
    cpdef cancel(self, Tag tag, Tag target)
    cpdef enter(self, timeout)
    cpdef bint advance(self) except -1
    cpdef bint backlog(self) except -1

cdef class Requester:
    cdef completed(self, Ring ring)
    cpdef withdraw(self, Ring ring)
