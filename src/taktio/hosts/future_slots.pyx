"""Short ways to the parts of the future protocol that `asyncio.Task` uses at every await.

A task has a fast path only for asyncio's own futures. Of a `FutureToken` it gets three attributes, sets
one and calls two, and the general way of doing that costs as much as all the rest of our work. The
names are interned, so here they are told by their addresses. Any other use goes the general way.
"""

cimport cython
from cpython.object cimport PyObject, PyObject_GenericGetAttr

from taktio.hosts.on_asyncio cimport FutureToken

cdef extern from "Python.h":
    """
    #include <stddef.h>

    typedef struct { PyObject_HEAD void *call; } taktio_callable;

    static void taktio_fill_slots(PyObject *token, void *get, void *set, PyObject *method) {
        ((PyTypeObject *)token)->tp_getattro = (getattrofunc)get;
        ((PyTypeObject *)token)->tp_setattro = (setattrofunc)set;
        ((PyTypeObject *)method)->tp_call = PyVectorcall_Call;
        ((PyTypeObject *)method)->tp_vectorcall_offset = offsetof(taktio_callable, call);
        ((PyTypeObject *)method)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void taktio_fill_slots(object token, void *get, void *set, object method)
    PyObject *Py_False
    int PyObject_GenericSetAttr(object target, object name, PyObject *value) except -1
    object PyObject_Vectorcall(object function, PyObject **arguments, size_t count, PyObject *names)
    Py_ssize_t PyVectorcall_NARGS(size_t count)


@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class Method:
    """A bound method that is quick to make."""

    cdef void *call  # First, as in `taktio_callable`.
    cdef FutureToken token


cdef inline Method bound(FutureToken token, void *call):
    cdef Method method = Method.__new__(Method)
    method.call, method.token = call, token
    return method


cdef get_loop(Method method, PyObject **given, size_t count, PyObject *names):
    return method.token._host.event_loop


cdef tuple context_only = ("context",)  # The last tuple that was equal to this.


cdef add_done_callback(Method method, PyObject **given, size_t count, PyObject *names):
    global context_only
    if names != NULL and names != <PyObject *>context_only and <tuple>names == context_only:
        context_only = <tuple>names
    if names == <PyObject *>context_only and PyVectorcall_NARGS(count) == 1:
        return method.token.add_done_callback(<object>given[0], <object>given[1])
    general = PyObject_GenericGetAttr(method.token, "add_done_callback")
    return PyObject_Vectorcall(general, given, count, names)


cdef get_attribute(FutureToken token, name):
    if name is "_asyncio_future_blocking":
        return token._asyncio_future_blocking
    if name is "get_loop":
        return bound(token, <void *>get_loop)
    if name is "add_done_callback":
        return bound(token, <void *>add_done_callback)
    return PyObject_GenericGetAttr(token, name)


cdef int set_attribute(FutureToken token, name, PyObject *value) except -1:
    if name is "_asyncio_future_blocking" and value == Py_False:
        token._asyncio_future_blocking = False
        return 0
    return PyObject_GenericSetAttr(token, name, value)


taktio_fill_slots(FutureToken, <void *>get_attribute, <void *>set_attribute, Method)
