from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_REFCNT, Py_XDECREF


cdef inline bint compiled() noexcept:
    return True

cdef inline bint unshared(target) noexcept:
    return Py_REFCNT(target) == 1

cdef inline void put(list items, Py_ssize_t index, item) noexcept:
    cdef PyObject *old = PyList_GET_ITEM(items, index)
    Py_INCREF(item)
    PyList_SET_ITEM(items, index, item)
    Py_XDECREF(old)
