import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from trio_ambient import wire
from trio_ambient.cli import main


@pytest.fixture
def ask(tmp_path):
    store = shutil.copy(Path(__file__).parents[1] / "stores/fixtures/version-1.db", tmp_path)

    def ask(*arguments, fails=False):
        result = CliRunner().invoke(main, [*arguments, "--store", store], catch_exceptions=False)
        assert bool(result.exit_code) == fails
        if "--json" in arguments:
            return [json.loads(line) for line in result.output.splitlines()]
        return result.output

    return ask


def test_runs(ask):
    assert [run["number"] for run in ask("runs", "--json", "-n", "3")] == [4, 3, 2]
    assert ask("runs", "--json", "--queue", "other") == []
    heading, row = ask("runs", "--status", "dead").splitlines()
    assert heading.split()[:3] == ["RUN", "QUEUE", "STATUS"]
    assert row.split()[:3] == ["2", "q", "dead"]
    assert row.endswith("ValueError: cannot do b-dead")


def test_show(ask):
    [run] = ask("show", "1", "--json")
    assert (run["trigger"]["payload"], run["attempts"], len(run["events"])) == ("a-done", 1, 2)
    assert "event bot: did a-done" in ask("show", "1")
    assert "attempt 1 failed at" in ask("show", "2")
    assert "there is no run 9" in ask("show", "9", fails=True)


def test_retry(ask):
    assert "run 1 is completed" in ask("retry", "2", "1", fails=True)
    assert "--all" in ask("retry", fails=True)
    [retried] = ask("retry", "--all", "--json")
    assert ask("show", str(retried["queued_as"]), "--json")[0]["status"] == "pending"


def test_discard_and_queues(ask):
    assert ask("discard", "2") == "run 2 discarded\n"
    [queue] = ask("queues", "--json")
    assert (queue["queue"], queue["pending"], queue["dead"], queue["cancelled"]) == ("q", 2, 0, 1)
    assert ask("queues").splitlines()[1].split()[:3] == ["q", "2", "0"]


@pytest.mark.parametrize("dialect", ["native", "adk-python", "adk-kotlin", "gemini-rs"])
def test_export(ask, dialect):
    [line] = ask("export", "b", "--dialect", dialect, "--app", "app").splitlines()
    assert wire.loads(line, dialect).content_text() == "go"
    assert "no session 'b'" in ask("export", "b", "--user", "nobody", fails=True)


def test_a_mistyped_store_is_not_created(tmp_path):
    result = CliRunner().invoke(main, ["runs"], env={"TRIO_AMBIENT_STORE": str(tmp_path / "a.db")})
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "there is no store" in result.output


def test_cron():
    result = CliRunner().invoke(main, ["cron", "30 7 * * 4", "--timezone", "Asia/Tokyo", "-n", "2"])
    assert [line[10:] for line in result.output.splitlines()] == ["T07:30:00+09:00 Thursday"] * 2
    result = CliRunner().invoke(main, ["cron", "@daily", "--timezone", "Mars/Base"])
    assert (result.exit_code, "Mars/Base" in result.output) == (1, True)
