from taktio.core.inline cimport inode_of


cdef tuple _SHARED_INODES

cpdef tuple identify(int fd)
