"""The host that keeps runs in a SQLite file, and its parts that other files beside a store share."""

from taktio.durable.sqlite.database import Database, Schema
from taktio.durable.sqlite.locks import FileLock, Listener, notify, store_lock
from taktio.durable.sqlite.tables import store_path

__all__ = [
    "Database",
    "FileLock",
    "Listener",
    "Schema",
    "notify",
    "store_lock",
    "store_path",
]
