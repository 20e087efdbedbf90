import subprocess
import sys
from pathlib import Path

import trio

from tests.cli.command import service

from .servers import PASSWORD

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


async def test_the_redis_example(redis, tmp_path):
    async with service(EXAMPLES / "redis_orders.py", cwd=tmp_path, REDIS_URL=redis.url) as running:
        async with redis.client() as client:
            await client.xadd("orders", {"item": "tea", "count": 2})
        assert await running.line_with("packing 2 x tea")


async def test_the_mail_example(dovecot, tmp_path):
    user = dovecot.new_name()
    away = b"From: bob@example.com\nAuto-Submitted: auto-replied\n\nI am away"
    question = b"From: ada@example.com\nSubject: Help\n\nIt is broken"
    await trio.to_thread.run_sync(dovecot.append, user, away, question)
    settings = {
        "IMAP_HOST": "127.0.0.1",
        "IMAP_PORT": str(dovecot.tls_port),
        "IMAP_USER": user,
        "IMAP_PASSWORD": PASSWORD,
        "SSL_CERT_FILE": str(dovecot.ca_file),
    }
    async with service(EXAMPLES / "mail_inbox.py", cwd=tmp_path, **settings) as running:
        await running.line_with("ada@example.com wrote 'Help': It is broken")
        assert "bob@" not in running.printed


WITHOUT_EXTRAS = """
import importlib, sys
import trio_ambient.sources.poll
assert not {"coredis", "imapclient"} & sys.modules.keys()
sys.modules.update(coredis=None, imapclient=None)
for name in ("redis", "imap"):
    try:
        importlib.import_module(f"trio_ambient.integrations.{name}")
    except ImportError as error:
        print(error)
"""


def test_a_missing_extra_gives_the_install_command():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    assert "pip install '.[redis]'" in printed and "pip install '.[imap]'" in printed
