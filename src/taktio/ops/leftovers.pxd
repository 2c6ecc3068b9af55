cimport cython

from taktio.core.inline cimport inode_of


cdef tuple _SHARED_INODES
cdef list _sockets
cdef object _PIPES

cpdef tuple identify(int fd)
@cython.locals(known=tuple)
cpdef identify_socket(sock, Py_ssize_t fd)
