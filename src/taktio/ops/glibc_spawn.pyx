"""`posix_spawn` with the extensions of glibc 2.34, which let it do all that `launch.py` asks of `Popen`."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from posix.fcntl cimport O_RDWR

cdef extern from "<spawn.h>" nogil:
    """
    #include <signal.h>

    /* Weak, so that a wheel built on an older C library finds them on a newer one, and loads without. */
    __attribute__((weak)) int
        posix_spawn_file_actions_addchdir_np(posix_spawn_file_actions_t *, const char *),
        posix_spawn_file_actions_addclosefrom_np(posix_spawn_file_actions_t *, int);
    #define taktio_can_spawn() (posix_spawn_file_actions_addclosefrom_np != NULL)
    extern char **environ;

    static int taktio_prepare(posix_spawnattr_t *attributes) {
        sigset_t ignored_by_python;
        sigemptyset(&ignored_by_python);
        sigaddset(&ignored_by_python, SIGPIPE);
        sigaddset(&ignored_by_python, SIGXFSZ);
        return posix_spawnattr_init(attributes)
            || posix_spawnattr_setsigdefault(attributes, &ignored_by_python)
            || posix_spawnattr_setflags(attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);
    }
    """
    ctypedef struct Actions "posix_spawn_file_actions_t":
        pass
    ctypedef struct Attributes "posix_spawnattr_t":
        pass
    char **environ
    bint taktio_can_spawn()
    int taktio_prepare(Attributes *)
    int begin "posix_spawn_file_actions_init"(Actions *)
    int end "posix_spawn_file_actions_destroy"(Actions *)
    int add_open "posix_spawn_file_actions_addopen"(Actions *, int fd, const char *path, int flags, int mode)
    int add_dup2 "posix_spawn_file_actions_adddup2"(Actions *, int source, int fd)
    int add_chdir "posix_spawn_file_actions_addchdir_np"(Actions *, const char *path)
    int add_close_from "posix_spawn_file_actions_addclosefrom_np"(Actions *, int fd)
    int posix_spawn(int *pid, const char *path, Actions *, Attributes *, char **argv, char **env)

cdef Attributes attributes

if not taktio_can_spawn() or taktio_prepare(&attributes):
    raise ImportError("this C library's posix_spawn cannot close the parent's descriptors")


cdef char **pointers_to(list strings) except NULL:
    cdef char **pointers = <char **>PyMem_Calloc(len(strings) + 1, sizeof(char *))
    if pointers == NULL:
        raise MemoryError
    for index in range(len(strings)):
        pointers[index] = <bytes>strings[index]
    return pointers


def spawn(const char *program, list argv, list env, bytes cwd, tuple streams):
    """The child's id, or 0 if nothing was started. No string may hold a null byte."""
    cdef Actions actions
    cdef char **arguments = NULL
    cdef char **variables = NULL
    cdef int fd, source, pid = 0, failed = 0
    begin(&actions)
    try:
        for fd, source in enumerate(streams):
            if source < 0:
                failed |= add_open(&actions, fd, "/dev/null", O_RDWR, 0)
            else:
                failed |= add_dup2(&actions, source, fd)
        if failed or add_close_from(&actions, 3) or (cwd is not None and add_chdir(&actions, cwd)):
            return 0
        arguments = pointers_to(argv)
        if env is not None:
            variables = pointers_to(env)
        with nogil:
            failed = posix_spawn(&pid, program, &actions, &attributes, arguments, variables or environ)
        return 0 if failed else pid
    finally:
        PyMem_Free(arguments)
        PyMem_Free(variables)
        end(&actions)
