import pytest

from .system import System


@pytest.fixture
def system(location_or_none):
    """`async with system:`, in memory and on each database."""
    return System(location_or_none)


@pytest.fixture
def stored(location):
    """As `system`, for what needs a store."""
    return System(location)
