from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_REFCNT, Py_XDECREF
from libc cimport stdlib
from posix.stat cimport S_IFMT, fstat, struct_stat


cdef extern from "Python.h":
    """
    static inline PyObject *taktio_lookup(PyObject *variable) {
        PyObject *value;
        return PyContextVar_Get(variable, NULL, &value) < 0 ? NULL : value;
    }

    /* How `_socket` has always begun its objects. `fileno()` takes a tenth of our time for a receive. */
    typedef struct { PyObject_HEAD int fd; } taktio_socket;
    #define taktio_fileno(sock) (((taktio_socket *)(sock))->fd)
    """
    object lookup "taktio_lookup"(variable)
    int fileno "taktio_fileno"(sock)

cdef inline tuple inode_of(int fd):
    cdef struct_stat status
    cdef int result
    with nogil:
        result = fstat(fd, &status)
    return None if result < 0 else (status.st_dev, status.st_ino, status.st_mode & S_IFMT)

cdef inline str getenv(bytes name):
    cdef const char *value = stdlib.getenv(name)
    return "" if value == NULL else value.decode("utf-8", "surrogateescape")

cdef inline bint compiled() noexcept:
    return True

cdef inline bint unshared(target) noexcept:
    return Py_REFCNT(target) == 1

cdef inline void put(list items, Py_ssize_t index, item) noexcept:
    cdef PyObject *old = PyList_GET_ITEM(items, index)
    Py_INCREF(item)
    PyList_SET_ITEM(items, index, item)
    Py_XDECREF(old)
