"""Each tenant has users of its own, and so its own sessions and ``user:`` state.

A ``SessionService`` knows no tenants, so the tenant is part of the user's id that it is given.
"""

from urllib.parse import quote, unquote

DEFAULT_USER = "system"


def session_user(tenant: str | None, user_id: str) -> str:
    """The ``user_id`` that a tenant's user has in sessions, such as ``tenant=acme;ann``."""
    if tenant is not None:
        return f"tenant={quote(tenant, safe='', errors='surrogatepass')};{user_id}"
    # A user of no tenant must not be taken for a tenant's.
    return f"tenant;{user_id}" if user_id.startswith(("tenant=", "tenant;")) else user_id


def tenant_and_user(user_id: str) -> tuple[str | None, str]:
    """The inverse of ``session_user``."""
    head, separator, user = user_id.partition(";")
    if separator and head.startswith("tenant="):
        return unquote(head.removeprefix("tenant="), errors="surrogatepass"), user
    return None, user if separator and head == "tenant" else user_id
