"""Flow control as pure decisions. Every queue asks here, and only keeps the books itself."""

import enum

import attrs


class WhenBusy(enum.StrEnum):
    """What to do with a trigger whose key already has one running or waiting."""

    QUEUE = "queue"  # wait in line
    SKIP = "skip"  # drop the newcomer
    KEEP_LATEST = "keep_latest"  # drop those that wait
    REPLACE = "replace"  # drop those that wait, and cancel the one that runs


@attrs.frozen
class Throttle:
    """At most ``runs`` attempts start in any ``per`` seconds, over all keys. The rest wait."""

    runs: int = attrs.field(validator=[attrs.validators.instance_of(int), attrs.validators.ge(1)])
    per: float = attrs.field(validator=attrs.validators.gt(0))


@attrs.frozen
class Burst:
    """Triggers of one key that come too close together to be run one by one."""

    began: float
    due: float


@attrs.frozen
class KeyState:
    """What a key has open when a trigger arrives."""

    running: bool = False
    waiting: bool = False
    burst: Burst | None = None  # of the newest waiting trigger, unless it has had an attempt


class Drop(enum.Enum):
    """Which of a key's waiting triggers give way to a newcomer."""

    NONE = enum.auto()
    NEWEST = enum.auto()
    ALL = enum.auto()


@attrs.frozen
class Admission:
    skip: bool = False
    drop: Drop = Drop.NONE
    cancel_running: bool = False
    burst: Burst | None = None  # if set, the newcomer waits until the burst is due


@attrs.frozen(kw_only=True)
class Flow:
    when_busy: WhenBusy = attrs.field(default=WhenBusy.QUEUE, converter=WhenBusy)
    debounce: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.ge(0))
    )
    max_debounce: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.ge(0))
    )
    throttle: Throttle | None = None

    @property
    def compares_triggers(self) -> bool:
        """Whether a trigger's fate can depend on others of its key."""
        return self.when_busy is not WhenBusy.QUEUE or bool(self.debounce)

    def admit(self, key: KeyState, now: float) -> Admission:
        if self.when_busy in (WhenBusy.KEEP_LATEST, WhenBusy.REPLACE):
            return Admission(
                drop=Drop.ALL if key.waiting else Drop.NONE,
                cancel_running=key.running and self.when_busy is WhenBusy.REPLACE,
                burst=self._extend(key.burst, now),
            )
        if key.burst and now < key.burst.due:
            return Admission(drop=Drop.NEWEST, burst=self._extend(key.burst, now))
        if self.when_busy is WhenBusy.SKIP and (key.running or key.waiting):
            return Admission(skip=True)
        return Admission(burst=self._extend(None, now))

    def _extend(self, burst: Burst | None, now: float) -> Burst | None:
        if not self.debounce:
            return None
        began = burst.began if burst else now
        longest = 10 * self.debounce if self.max_debounce is None else self.max_debounce
        return Burst(began, due=min(now + self.debounce, began + longest))
