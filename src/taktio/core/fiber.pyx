"""The compiled twin of `fiber.py`, which documents each name."""

from cpython.object cimport PyObject

cdef extern from "Python.h":
    """
    static _Thread_local PyObject *taktio_running, *taktio_waker;

    static inline PyObject *taktio_own(PyObject *new_reference) { return new_reference; }

    /* Cython would record a traceback for the StopIteration that carries each result, which costs
       more than the rest of a round trip. So Pause's iterator slots are filled by hand: am_send
       needs no exception at all (Python 3.11), and tp_iternext needs none for None (3.12 on). */
    static PyObject *taktio_advance(PyObject *, int *);

    static PySendResult taktio_am_send(PyObject *self, PyObject *ignored, PyObject **result) {
        int finished;
        *result = taktio_advance(self, &finished);
        return !*result ? PYGEN_ERROR : finished ? PYGEN_RETURN : PYGEN_NEXT;
    }

    static PyObject *taktio_iternext(PyObject *self) {
        int finished;
        PyObject *result = taktio_advance(self, &finished);
        if (!result || !finished) return result;
        if (result != Py_None) {
            PyObject *stop = PyObject_CallOneArg(PyExc_StopIteration, result);
            if (stop) PyErr_SetObject(PyExc_StopIteration, stop);
            Py_XDECREF(stop);
        }
        Py_DECREF(result);
        return NULL;
    }

    static void taktio_fill_slots(PyObject *type) {
        static PyAsyncMethods methods = {.am_send = taktio_am_send};
        ((PyTypeObject *)type)->tp_as_async = &methods;
        ((PyTypeObject *)type)->tp_iternext = taktio_iternext;
    }

    static PyObject *taktio_same_instance(
        PyObject *type, PyObject *const *args, size_t count, PyObject *names
    ) {
        static PyObject *instance;
        if (PyVectorcall_NARGS(count) || names)
            return PyErr_Format(PyExc_TypeError, "%s() takes no arguments", ((PyTypeObject *)type)->tp_name);
        if (!instance || Py_TYPE(instance) != (PyTypeObject *)type)
            Py_XSETREF(instance, PyObject_CallMethod(type, "__new__", "O", type));
        return Py_XNewRef(instance);
    }
    #define taktio_share_instance(type) (((PyTypeObject *)(type))->tp_vectorcall = taktio_same_instance)
    """
    void taktio_share_instance(object cls)
    PyObject *taktio_running
    PyObject *taktio_waker
    object taktio_own(PyObject *new_reference)
    ctypedef enum PySendResult: PYGEN_RETURN, PYGEN_ERROR, PYGEN_NEXT
    PySendResult PyIter_Send(object coroutine, object value, PyObject **result)
    PyObject *PyObject_CallMethod(object target, const char *name, const char *format, ...)
    void taktio_fill_slots(object cls)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1


cdef class Pause:
    cdef _result(self):
        raise NotImplementedError

    def __iter__(self):
        return self


cdef object advance "taktio_advance"(object pause, int *finished):
    finished[0] = (<Pause>pause).yielded
    if finished[0]:
        return (<Pause>pause)._result()
    (<Pause>pause).yielded = True
    return pause


taktio_fill_slots(Pause)


cdef class Ended:
    def __init__(self, value, error):
        self.value = value
        self.error = error


def share_instance(cls):
    taktio_share_instance(cls)


cpdef running():
    if taktio_running != NULL:
        return <object>taktio_running


def forget():
    global taktio_running, taktio_waker
    taktio_running = taktio_waker = NULL


cpdef waking():
    if taktio_waker != NULL:
        return <object>taktio_waker


cpdef wake(host, context, callback, argument):
    global taktio_waker
    cdef PyObject *outer = taktio_waker
    PyContext_Enter(context)
    taktio_waker = <PyObject *>host
    try:
        callback(argument)
    finally:
        taktio_waker = outer
        PyContext_Exit(context)


cpdef resume(scheduler, coroutine, context, error):
    global taktio_running
    cdef PyObject *outer = taktio_running
    cdef PyObject *result = NULL
    cdef PySendResult how = PYGEN_ERROR
    PyContext_Enter(context)
    taktio_running = <PyObject *>scheduler
    if error is None:
        how = PyIter_Send(coroutine, None, &result)
    else:
        result = PyObject_CallMethod(coroutine, "throw", "(O)", <PyObject *>error)
        how = PYGEN_ERROR if result == NULL else PYGEN_NEXT
    taktio_running = outer
    PyContext_Exit(context)
    if how == PYGEN_ERROR:
        return caught()
    return taktio_own(result) if how == PYGEN_NEXT else Ended(taktio_own(result), None)


cdef Ended caught():
    """Kept apart, because even a `try` block that catches nothing has a cost."""
    try:
        taktio_own(NULL)
    except StopIteration as stop:
        return Ended(stop.value, None)
    except BaseException as failure:
        return Ended(None, failure)
