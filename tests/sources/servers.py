"""Throwaway Redis and Dovecot servers on loopback, with and without TLS."""

import grp
import imaplib
import itertools
import os
import pwd
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress
from signal import SIGKILL

import trustme

from tests.postgres import free_port

PASSWORD = "not/for@logs"
UNICODE_USER, UNICODE_PASSWORD = "unicode", "pässwörd"


def find_program(*names):
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


class Server:
    def __init__(self, program, folder):
        self.program, self.folder = program, folder
        self.port, self.tls_port = free_port(), free_port()
        self.ca_file, self.cert_file = folder / "ca.pem", folder / "server.pem"
        self._numbers = itertools.count()
        self._process = None
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.cert_file)

    def new_name(self):
        return f"test{next(self._numbers)}"

    def start(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + 30
        while not self._answers():
            alive = self._process.poll() is None and time.monotonic() < deadline
            assert alive, (self.folder / "log").read_text()
            time.sleep(0.01)

    def kill(self):
        """As a crash would: the server and every process that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, SIGKILL)
        self._process.wait()
        while self._listens():
            time.sleep(0.01)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 10) as probe:
            probe.sendall(self.hello)
            return self.ready in probe.recv(1000)
        return False


class Redis(Server):
    hello, ready = f"AUTH {PASSWORD}\r\nPING\r\n".encode(), b"PONG"

    def command(self):
        settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "unixsocket": self.folder / "socket",
            "dir": self.folder,
            "save": "",
            "appendonly": "yes",
            "appendfsync": "no",  # only the server crashes here, not its host
            "requirepass": PASSWORD,
            "tls-port": self.tls_port,
            "tls-cert-file": self.cert_file,
            "tls-key-file": self.cert_file,
            "tls-auth-clients": "no",
        }
        return [self.program, *(str(x) for k, v in settings.items() for x in (f"--{k}", v))]

    @property
    def url(self):
        return f"redis://:not%2Ffor%40logs@127.0.0.1:{self.port}"

    @property
    def tls_url(self):
        return f"rediss://:not%2Ffor%40logs@127.0.0.1:{self.tls_port}"

    def client(self):
        import coredis

        return coredis.Redis("127.0.0.1", self.port, password=PASSWORD, decode_responses=True)


_DOVECOT = """
base_dir = {folder}/run
state_dir = {folder}/state
log_path = {folder}/log
protocols = imap
listen = 127.0.0.1
ssl_cert = <{cert}
ssl_key = <{cert}
default_login_user = {user}
default_internal_user = {user}
default_internal_group = {group}
first_valid_uid = 1
auth_failure_delay = 0
auth_mechanisms = plain xoauth2
auth_username_chars =
mail_max_userip_connections = 100
mail_fsync = never
mail_location = maildir:{folder}/mail/%u
passdb {{
  driver = passwd-file
  args = {folder}/passwords
}}
passdb {{
  driver = static
  args = password={password}
}}
userdb {{
  driver = static
  args = uid={user} gid={group} home={folder}/mail/%u
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  service_count = 0
  inet_listener imap {{
    port = {port}
  }}
  inet_listener imaps {{
    port = {tls_port}
  }}
}}
service imap {{
  service_count = 0
}}
"""


class Dovecot(Server):
    hello, ready = b"", b"* OK"

    def command(self):
        account = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
        self.folder.chmod(0o777)  # as root, Dovecot reads mail only as another user
        (self.folder / "passwords").write_text(f"{UNICODE_USER}:{{PLAIN}}{UNICODE_PASSWORD}\n")
        # A killed process may still hold a socket here, which would pass for a running server.
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        (settings := self.folder / "dovecot.conf").write_text(
            _DOVECOT.format(
                folder=self.folder,
                cert=self.cert_file,
                user=account.pw_name,
                group=grp.getgrgid(account.pw_gid).gr_name,
                password=PASSWORD,
                port=self.port,
                tls_port=self.tls_port,
            )
        )
        return [self.program, "-F", "-c", settings]

    def trusting_context(self):
        return ssl.create_default_context(cafile=self.ca_file)

    @contextmanager
    def client(self, user):
        with imaplib.IMAP4("127.0.0.1", self.port, timeout=30) as client:
            client.login(user, PASSWORD)
            yield client

    def append(self, user, *messages, folder="INBOX", received=None):
        with self.client(user) as client:
            for message in messages:
                assert client.append(folder, None, received, message)[0] == "OK"
