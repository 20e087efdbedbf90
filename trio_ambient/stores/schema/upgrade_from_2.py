"""From version 2 to 3. New tables and indexes need nothing here: see ``tables.py``."""

from ..drivers.driver import Transaction

# Release 0.2 left these in a store that it had migrated, to make processes of 0.1 fail.
_DROP_ON_POSTGRES = """
DROP VIEW IF EXISTS ambient_triggers;
DROP FUNCTION IF EXISTS ambient_was_upgraded;
DROP TABLE IF EXISTS ambient_triggers_1, ambient_starts
"""
_DROP_ON_SQLITE = """
DROP TRIGGER IF EXISTS ambient_upgraded_queue;
DROP TABLE IF EXISTS ambient_triggers;
DROP TABLE IF EXISTS ambient_starts
"""


def upgrade(tx: Transaction) -> None:
    tx.script(_DROP_ON_POSTGRES if tx.is_postgres else _DROP_ON_SQLITE)
    # A field in the details of a run has a new name. Inside a text, the quotes would be escaped.
    tx.run(
        "UPDATE ambient_runs SET details = replace(details, ?, ?) WHERE details LIKE ?",
        *('"excused":', '"attempts_lost_to_crashes":', '%"excused":%'),
    )
