"""Ambient agents for Trio: woken by a schedule, a webhook or a file, stopped by one cancel."""

# ruff: noqa: F401, F403
from .agents import *
from .agents.llm import *
from .agents.teams import *
from .errors import AmbientError, IntakeClosed
from .events import *
from .runtime import *
from .sessions import *
from .stores import *
from .triggers.channel import ChannelSource
from .triggers.cron import *
from .triggers.delivery import Deliver
from .triggers.files import *
from .triggers.source import EventSource
from .triggers.webhook import *
from .triggers.webhook.verifiers import *
