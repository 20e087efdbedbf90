"""The ambient agent: intake, the queue, flow control and dispatch."""

from .ambient import AmbientAgent, AmbientStatus
from .flow import Throttle, WhenBusy
from .job import Outcome
from .outputs import RunOutput
from .policy import RunnerTriggerConfig, TriggerSessionPolicy
from .retry import Retry
from .run import Run, current_run
from .statistics import Statistics

__all__ = [
    "AmbientAgent",
    "AmbientStatus",
    "Outcome",
    "Retry",
    "Run",
    "RunOutput",
    "RunnerTriggerConfig",
    "Statistics",
    "Throttle",
    "TriggerSessionPolicy",
    "WhenBusy",
    "current_run",
]
