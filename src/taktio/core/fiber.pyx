"""The compiled twin of `fiber.py`, which documents each name."""

from cpython.object cimport PyObject

cdef extern from "Python.h":
    """
    static _Thread_local PyObject *taktio_running;

    static PyObject *taktio_lookup(PyObject *variable) {
        PyObject *value;
        return PyContextVar_Get(variable, NULL, &value) < 0 ? NULL : value;
    }

    static PyObject *taktio_send(PyObject *coroutine, int *returned) {
        PyObject *result;
        *returned = PyIter_Send(coroutine, Py_None, &result) == PYGEN_RETURN;
        return result;
    }

    /* Cython would record a traceback for the StopIteration that carries each result, which costs
       more than the rest of a round trip. So Pause's iterator slots are filled by hand: am_send
       needs no exception at all (Python 3.11), and tp_iternext needs none for None (3.12 on). */
    static PyObject *(*taktio_advance)(PyObject *, int *);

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

    static void taktio_fill_slots(PyObject *type, PyObject *(*advance)(PyObject *, int *)) {
        static PyAsyncMethods methods = {.am_send = taktio_am_send};
        taktio_advance = advance;
        ((PyTypeObject *)type)->tp_as_async = &methods;
        ((PyTypeObject *)type)->tp_iternext = taktio_iternext;
    }
    """
    PyObject *taktio_running
    object taktio_lookup(object variable)
    object taktio_send(object coroutine, int *returned)
    void taktio_fill_slots(object cls, object (*advance)(object, int *))
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1


cdef class Pause:
    cpdef outcome(self):
        raise NotImplementedError

    def __iter__(self):
        return self


cdef object advance(object pause, int *finished):
    finished[0] = (<Pause>pause).yielded
    if finished[0]:
        return (<Pause>pause).outcome()
    (<Pause>pause).yielded = True
    return pause


taktio_fill_slots(Pause, advance)


cdef class Returned:
    def __init__(self, value):
        self.value = value


cpdef running():
    return None if taktio_running == NULL else <object>taktio_running


def forget():
    global taktio_running
    taktio_running = NULL


cpdef lookup(variable):
    return taktio_lookup(variable)


cpdef call(context, callback, argument):
    PyContext_Enter(context)
    try:
        callback(argument)
    finally:
        PyContext_Exit(context)


cpdef resume(scheduler, coroutine, context, error):
    global taktio_running
    cdef PyObject *outer = taktio_running
    cdef int returned = 0
    PyContext_Enter(context)
    taktio_running = <PyObject *>scheduler
    try:
        if error is None:
            result = taktio_send(coroutine, &returned)
            return Returned(result) if returned else result
        try:
            return coroutine.throw(error)
        except StopIteration as stop:
            return Returned(stop.value)
    finally:
        taktio_running = outer
        PyContext_Exit(context)
