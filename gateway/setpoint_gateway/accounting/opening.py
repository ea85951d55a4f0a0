"""Chooses a store by its config."""

from setpoint_gateway.accounting.store import Store
from setpoint_gateway.config import StoreConfig


def open_store(config: StoreConfig) -> Store:
    """It connects when it is first used. Each is imported only by a gateway that needs it."""
    if config.path:
        from setpoint_gateway.accounting.sqlite import SqliteStore

        return SqliteStore(config.path)
    from setpoint_gateway.accounting.valkey import ValkeyStore

    return ValkeyStore(config)
