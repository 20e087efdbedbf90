"""Ambient agents for Trio: woken by a schedule, a webhook or a file, stopped by one cancel."""

from . import _logs
from .agents import Agent, AgentInvoker, Context, FunctionAgent, Runner
from .agents.llm import (
    Fallback,
    FunctionTool,
    LlmAgent,
    Model,
    ModelRequest,
    Tool,
    ToolContext,
    ToolError,
)
from .agents.teams import LoopAgent, ParallelAgent, SequentialAgent
from .ambient import AmbientAgent, AmbientStatus, drain_all
from .errors import AmbientError, Defer, FailRun, IntakeClosed, StepFailed
from .events import (
    Blob,
    CacheMetadata,
    Citation,
    CitationMetadata,
    CodeExecutionResult,
    Content,
    Event,
    EventActions,
    ExecutableCode,
    FileData,
    FinishReason,
    FunctionCall,
    FunctionResponse,
    GroundingChunk,
    GroundingMetadata,
    GroundingSegment,
    GroundingSource,
    GroundingSupport,
    NodeInfo,
    Part,
    TriggerEvent,
    UsageMetadata,
    wire,
)
from .inspector import Inspector
from .queue.flow import Batch, Tenants, Throttle, WhenBusy
from .queue.records import (
    Failure,
    QueueStatistics,
    RunPage,
    RunRecord,
    Spending,
    Step,
    Throughput,
    WaitingFor,
)
from .queue.states import Outcome
from .queue.statistics import Statistics
from .run.approval import Approval
from .run.handle import RunHandle
from .run.outputs import RunOutput
from .run.retry import Retry
from .run.run import Run, current_run
from .run.signals import Signal
from .sessions import InMemorySessionService, Session, SessionService
from .sources.channel import ChannelSource
from .sources.cron import (
    CronTrigger,
    FileTickWatermark,
    MissedTickPolicy,
    Schedule,
    Schedules,
    TickWatermark,
)
from .sources.delivery import Deliver
from .sources.files import FileWatchTrigger
from .sources.poll import PollSource
from .sources.source import EventSource
from .sources.storage import Cursor
from .sources.webhook import (
    Delivery,
    Reply,
    WebhookMount,
    WebhookRejected,
    WebhookRequest,
    WebhookServer,
    WebhookTrigger,
    WebhookVerifier,
)
from .sources.webhook.verifiers import (
    GitHubVerifier,
    GoogleOIDCVerifier,
    MetaVerifier,
    MicrosoftGraphVerifier,
    SlackVerifier,
    StandardWebhooksVerifier,
    StripeVerifier,
    TokenVerifier,
)
from .stores import Erased, Store, StoreQueue, open_store
from .usage import Budget, Usage
from .worker.attempts import RunTimedOut
from .worker.turns import RunnerTriggerConfig, TriggerSessionPolicy

_logs.clean_logs()

__all__ = [
    "Agent",
    "AgentInvoker",
    "AmbientAgent",
    "AmbientError",
    "AmbientStatus",
    "Approval",
    "Batch",
    "Blob",
    "Budget",
    "CacheMetadata",
    "ChannelSource",
    "Citation",
    "CitationMetadata",
    "CodeExecutionResult",
    "Content",
    "Context",
    "CronTrigger",
    "Cursor",
    "Defer",
    "Deliver",
    "Delivery",
    "Erased",
    "Event",
    "EventActions",
    "EventSource",
    "ExecutableCode",
    "FailRun",
    "Failure",
    "Fallback",
    "FileData",
    "FileTickWatermark",
    "FileWatchTrigger",
    "FinishReason",
    "FunctionAgent",
    "FunctionCall",
    "FunctionResponse",
    "FunctionTool",
    "GitHubVerifier",
    "GoogleOIDCVerifier",
    "GroundingChunk",
    "GroundingMetadata",
    "GroundingSegment",
    "GroundingSource",
    "GroundingSupport",
    "InMemorySessionService",
    "Inspector",
    "IntakeClosed",
    "LlmAgent",
    "LoopAgent",
    "MetaVerifier",
    "MicrosoftGraphVerifier",
    "MissedTickPolicy",
    "Model",
    "ModelRequest",
    "NodeInfo",
    "Outcome",
    "ParallelAgent",
    "Part",
    "PollSource",
    "QueueStatistics",
    "Reply",
    "Retry",
    "Run",
    "RunHandle",
    "RunOutput",
    "RunPage",
    "RunRecord",
    "RunTimedOut",
    "Runner",
    "RunnerTriggerConfig",
    "Schedule",
    "Schedules",
    "SequentialAgent",
    "Session",
    "SessionService",
    "Signal",
    "SlackVerifier",
    "Spending",
    "StandardWebhooksVerifier",
    "Statistics",
    "Step",
    "StepFailed",
    "Store",
    "StoreQueue",
    "StripeVerifier",
    "Tenants",
    "Throttle",
    "Throughput",
    "TickWatermark",
    "TokenVerifier",
    "Tool",
    "ToolContext",
    "ToolError",
    "TriggerEvent",
    "TriggerSessionPolicy",
    "Usage",
    "UsageMetadata",
    "WaitingFor",
    "WebhookMount",
    "WebhookRejected",
    "WebhookRequest",
    "WebhookServer",
    "WebhookTrigger",
    "WebhookVerifier",
    "WhenBusy",
    "current_run",
    "drain_all",
    "open_store",
    "wire",
]
