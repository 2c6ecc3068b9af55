"""What performs the primitive operations: io_uring, or selectors where that cannot be had."""
