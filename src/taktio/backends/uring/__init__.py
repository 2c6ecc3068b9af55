"""The io_uring backend, written once over two rings."""
