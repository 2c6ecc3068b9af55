"""The outside tests that are not run, or that pass on uvloop and not on our loop. Keys match tests' ids."""

import re

OFF_LOOPBACK = {
    r"DNS::test_getaddrinfo_(1|2|3|4|5|6|8|9|11|21|22|broadcast|close_loop)$": "asks a name server",
    r"test_udp_sendto_dns$": "sends to a public name",
    r"test_udp_sendto_broadcast$": "broadcasts",
    r"test_sockets.py::test_(getaddrinfo|connect_tcp_getaddrinfo_context)\[": "asks a name server",
    r"test_bind_link_local\[": "listens on another interface",
    r"test_lazyimport.py": "installs packages",
}

WOULD_HANG = {
    r"TCPSSL::test_shutdown_timeout_handler_not_set": (
        "wants a paused protocol's unread bytes dropped when the peer finishes; we keep them, as asyncio does"
    ),
}

EXCEPTIONS = {
    r"test_fs_event.py|test_libuv_api.py|test_socket_sync_remove": "uses libuv's own objects",
    r"test_uvloop_policy$|test_uvloop_run_1|test_use_uvloop": "asks whether the loop is a uvloop.Loop",
    r"test_thread_name_prefix_in_default_executor": "wants threads named after uvloop",
    r"test_process_delayed_stdio": "passes a private argument of uvloop's",
    r"test_flush_before_shutdown": "reaches into uvloop's own TLS object",
    r"test_pseudosocket": "tests uvloop's own socket wrapper; we give asyncio's",
    r"test_tcp_handle_abort_in_connection_made": "wants None, where asyncio and we give a closed socket",
    r"test_create_server_buffered_2": "wants uvloop's wording for get_buffer's error; we pass it on as it is",
    r"test_create_datagram_endpoint_wrong_sock": "wants an error's wording from before Python 3.13",
    r"test_set_task_name": "wants a call of set_name that asyncio's own create_task no longer makes",
    r"test_signals_no_SIGCHLD": "wants a refusal that only libuv needs",
    r"test_create_datagram_endpoint_reuse_address": "passes an argument that Python 3.11 removed",
    r"Unix::test_create_unix_server_path_stream_bittype": "passes an argument that came in Python 3.13",
    **WOULD_HANG,
}


def reason_for(test, reasons):
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, test)), None)
