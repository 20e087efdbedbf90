"""Notes each message in an inbox, except those that programs sent.

export IMAP_HOST=imap.example.com IMAP_USER=support@example.com IMAP_PASSWORD=...
trio-ambient run docs/examples/mail_inbox.py
"""

import os

import trio_ambient as ta
from trio_ambient.integrations.imap import MailSource


def from_a_person(trigger):
    # Two programs that answer each other's mail never stop.
    return not trigger.payload["automatic"]


async def note(trigger):
    mail = trigger.payload
    return f"{mail['from']} wrote {mail['subject']!r}: {mail['text'][:80]}"


inbox = MailSource(
    os.environ["IMAP_HOST"],
    os.environ["IMAP_USER"],
    os.environ["IMAP_PASSWORD"],
    port=int(os.environ.get("IMAP_PORT", "993")),
    existing=True,
)
app = ta.AmbientAgent.from_handler(note, inbox, accept=from_a_person)
