/* The finder and loader of the compiled modules, which are all linked into this one.

   Finding and mapping a shared object for each of them was over a quarter of what a first `Exec` adds to
   asyncio's import. A module is still executed only when it is first imported.

   setup.py defines MODULES as a call of MODULE(name, init function) for each. */

#include <Python.h>

typedef PyObject *Init(void);

#define MODULE(name, init) Init init;
MODULES
#undef MODULE

static Init *init_of(PyObject *wanted) {
#define MODULE(name, init) if (!PyUnicode_CompareWithASCIIString(wanted, #name)) return init;
    MODULES
    return NULL;
}

static PyObject *find_spec(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *parameters[] = {"fullname", "path", "target", NULL};
    PyObject *name, *unused;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "U|OO", parameters, &name, &unused, &unused)) return NULL;
    if (!init_of(name)) Py_RETURN_NONE;
    PyObject *own = PyObject_GetAttrString(self, "__spec__");
    PyObject *spec = own ? PyObject_CallFunctionObjArgs((PyObject *)Py_TYPE(own), name, self, NULL) : NULL;
    PyObject *file = spec ? PyModule_GetFilenameObject(self) : NULL;
    if (!file || PyObject_SetAttrString(spec, "origin", file) < 0) Py_CLEAR(spec);
    Py_XDECREF(file);
    Py_XDECREF(own);
    return spec;
}

static PyObject *create_module(PyObject *self, PyObject *spec) {
    PyObject *name = PyObject_GetAttrString(spec, "name");
    if (!name) return NULL;
    Init *init = PyUnicode_Check(name) ? init_of(name) : NULL;
    PyObject *definition = init ? init() : PyErr_Format(PyExc_ImportError, "%R is not compiled", name);
    Py_DECREF(name);
    return definition ? PyModule_FromDefAndSpec((PyModuleDef *)definition, spec) : NULL;
}

static PyObject *exec_module(PyObject *self, PyObject *module) {
    PyModuleDef *definition = PyModule_GetDef(module);
    if (!definition) return PyErr_Format(PyExc_ImportError, "%R is not compiled", module);
    return PyModule_ExecDef(module, definition) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"find_spec", (PyCFunction)(void (*)(void))find_spec, METH_VARARGS | METH_KEYWORDS},
    {"create_module", create_module, METH_O},
    {"exec_module", exec_module, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "taktio._compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&definition); }
