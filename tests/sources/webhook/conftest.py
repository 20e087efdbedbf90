import pytest


@pytest.fixture(params=["hypercorn", "httptools"])
def engine(request):
    return request.param
