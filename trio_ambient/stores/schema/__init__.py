"""The store's tables, and how an older store gets them. A released upgrade keeps its effect."""

from ...errors import AmbientError
from ..drivers.driver import Transaction
from . import upgrade_from_1, upgrade_from_2
from .tables import TABLES

VERSION = 3
_UPGRADES = {1: upgrade_from_1.upgrade, 2: upgrade_from_2.upgrade}


def check_version(version: int, store: str) -> None:
    if version > VERSION:
        raise AmbientError(
            "store.newer_schema",
            f"{store} has schema version {version}, and this release reads up to {VERSION}: "
            "upgrade trio_ambient",
        )


def migrate(tx: Transaction, version: int) -> None:
    """Bring a store up to date in one transaction, so that a kill leaves it as it was.

    Version 0 is an empty database.
    """
    for older in range(version or VERSION, VERSION):
        _UPGRADES[older](tx)
    tx.script(TABLES)


def not_found(store: str) -> AmbientError:
    return AmbientError("store.not_found", f"there is no store at {store}")
