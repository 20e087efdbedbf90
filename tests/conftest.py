import gc
import os

import pytest

from .postgres import find_programs, running_cluster


def pytest_configure():
    # The tests start hundreds of processes. With this set, each would compile the package anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, because many tests wait for a process or a timer."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_collection_finish():
    gc.freeze()  # every sweep collects garbage, which need not scan the imported modules again


@pytest.hookimpl(wrapper=True)
def pytest_sessionfinish(session):
    """With NO_SKIPS set, a missing extra or server fails the run. Opt-in tests may still skip."""
    # Under pytest-xdist only the controller knows what every worker skipped.
    if os.environ.get("NO_SKIPS") and not hasattr(session.config, "workerinput"):
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        skipped = [
            each for each in reporter.stats.get("skipped", []) if "opt-in" not in str(each.longrepr)
        ]
        if skipped:
            reporter.write_line(f"NO_SKIPS is set, but {len(skipped)} were skipped", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
    return (yield)


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("psycopg", reason="needs the extra: pip install '.[postgres]'")
    if find_programs() is None:
        pytest.skip("needs PostgreSQL's server programs: apt-get install postgresql")
    with running_cluster("-c fsync=off") as cluster:  # only the server crashes here, not its host
        yield cluster


def _location(request, tmp_path):
    if request.param != "postgres":
        yield str(tmp_path / "ambient.db") if request.param == "sqlite" else None
        return
    cluster = request.getfixturevalue("cluster")
    yield (url := cluster.new_database())
    cluster.drop_database(url)  # each takes 8 MB, and there are hundreds


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where an empty store of each kind can be opened."""
    yield from _location(request, tmp_path)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def location_or_none(request, tmp_path):
    yield from _location(request, tmp_path)
