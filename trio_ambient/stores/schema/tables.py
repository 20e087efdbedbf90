"""The current tables. To add a table or an index, add it here and nowhere else.

Every migration ends by running this, which creates whatever is missing. A change to a table or an
index that a released version has also needs a step in the latest ``upgrade_from`` module.

A queue's size swings faster than a planner's statistics, so no query may leave it a choice: each
has exactly one index that can serve it. That is why several indexes are on expressions.

``$name`` is text that sorts by its bytes. ``$serial`` is a primary key that the database numbers,
and ``$number_key`` is one that we number.
"""

TABLES = """
CREATE TABLE IF NOT EXISTS ambient_queues (
    name $name PRIMARY KEY,
    -- `Totals`, as JSON.
    totals TEXT NOT NULL
);

-- `QueueSettings`, and when a worker last recorded them.
CREATE TABLE IF NOT EXISTS ambient_queue_settings (
    name $name PRIMARY KEY,
    retention DOUBLE PRECISION NOT NULL,
    max_pending BIGINT NOT NULL,
    max_pending_bytes BIGINT NOT NULL,
    -- NULL until a worker has said.
    has_tenants BOOLEAN,
    app_name $name,
    seen_at DOUBLE PRECISION NOT NULL
);

-- For a queue that is named after its handler: where that handler is defined.
CREATE TABLE IF NOT EXISTS ambient_queue_programs (name $name PRIMARY KEY, program TEXT NOT NULL);

-- What clients have sent, and no queue has taken in yet.
CREATE TABLE IF NOT EXISTS ambient_inbox (
    seq $serial,
    queue $name NOT NULL,
    -- NULL for a signal.
    run_id $name,
    -- The id that the sender chose, if any.
    given_id $name,
    sent_at DOUBLE PRECISION NOT NULL,
    not_before DOUBLE PRECISION,
    bytes BIGINT NOT NULL,
    -- As a JSON object, what the queue must know without parsing the body.
    details TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS ambient_inbox_queue ON ambient_inbox (queue, (seq + 0));
CREATE INDEX IF NOT EXISTS ambient_inbox_id ON ambient_inbox (given_id) WHERE given_id IS NOT NULL;

-- The id that a client was given for what turned out to be a duplicate.
CREATE TABLE IF NOT EXISTS ambient_run_aliases (
    alias $name PRIMARY KEY, run_id $name NOT NULL, checked_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX IF NOT EXISTS ambient_run_aliases_age ON ambient_run_aliases (checked_at);
CREATE INDEX IF NOT EXISTS ambient_run_aliases_run ON ambient_run_aliases (run_id);

-- Erasures that workers must apply to the incoming runs up to a number: see `erasures.py`.
CREATE TABLE IF NOT EXISTS ambient_erasures (
    queue $name NOT NULL, up_to BIGINT NOT NULL, digests $name NOT NULL,
    PRIMARY KEY (queue, up_to, digests)
);

-- The columns are the fields of `RunState`, which explains them.
CREATE TABLE IF NOT EXISTS ambient_runs (
    number $number_key,
    id $name NOT NULL,
    queue $name NOT NULL,
    state $name NOT NULL,
    key_name $name,
    session_name $name,
    tenant_name $name NOT NULL,
    position BIGINT,
    rank DOUBLE PRECISION,
    ticket BIGINT,
    not_before DOUBLE PRECISION,
    attempts INTEGER NOT NULL,
    bytes BIGINT NOT NULL,
    rerun_failed BOOLEAN NOT NULL,
    worker TEXT,
    lease BIGINT,
    lease_until DOUBLE PRECISION,
    accepted_at DOUBLE PRECISION NOT NULL,
    started_at DOUBLE PRECISION,
    finished_at DOUBLE PRECISION,
    -- The fields that no query needs, as a JSON object of those that differ from their defaults.
    details TEXT,
    result TEXT,
    parent_id $name,
    -- Only while it is an open child, whose signals count from its root's acceptance.
    signals_since DOUBLE PRECISION
);
CREATE INDEX IF NOT EXISTS ambient_runs_id ON ambient_runs (id);
CREATE INDEX IF NOT EXISTS ambient_runs_state ON ambient_runs (queue, state, (number + 0));
CREATE INDEX IF NOT EXISTS ambient_runs_ready ON ambient_runs (queue, tenant_name, rank, ticket)
    WHERE state = 'ready';
CREATE INDEX IF NOT EXISTS ambient_runs_timer ON ambient_runs (queue, not_before, ticket)
    WHERE state = 'delayed' OR state = 'sleeping' OR state = 'suspended';
CREATE INDEX IF NOT EXISTS ambient_runs_key ON ambient_runs (queue, key_name, position)
    WHERE position IS NOT NULL AND key_name IS NOT NULL;
CREATE INDEX IF NOT EXISTS ambient_runs_session ON ambient_runs (queue, session_name, position)
    WHERE position IS NOT NULL AND session_name IS NOT NULL;
CREATE INDEX IF NOT EXISTS ambient_runs_expiry ON ambient_runs (queue, finished_at)
    WHERE finished_at IS NOT NULL AND state <> 'dead';
CREATE INDEX IF NOT EXISTS ambient_runs_unreported ON ambient_runs (queue, (not_before + 0), ticket)
    WHERE state = 'dead' AND not_before IS NOT NULL;
CREATE INDEX IF NOT EXISTS ambient_runs_children ON ambient_runs (parent_id, (-number))
    WHERE parent_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS ambient_runs_signals ON ambient_runs (queue, signals_since)
    WHERE signals_since IS NOT NULL;
-- For people's searches, newest first. A run with no key or no tenant has no entry to keep up.
CREATE INDEX IF NOT EXISTS ambient_runs_of_key
    ON ambient_runs ((queue || '"' || key_name), (-number))
    WHERE key_name >= '';
CREATE INDEX IF NOT EXISTS ambient_runs_of_tenant
    ON ambient_runs ((queue || '"' || tenant_name), (-number))
    WHERE tenant_name <> '';

-- Apart from the runs, so that a change of state does not write the payload again.
CREATE TABLE IF NOT EXISTS ambient_run_triggers (
    run BIGINT NOT NULL,
    position INTEGER NOT NULL,
    queue $name NOT NULL,
    source $name NOT NULL,
    id $name NOT NULL,
    -- Once false, the same id may be delivered again.
    remembered BOOLEAN NOT NULL,
    -- The id of the run that this trigger had before it joined a batch.
    former_run $name,
    body TEXT NOT NULL,
    PRIMARY KEY (run, position)
);
CREATE INDEX IF NOT EXISTS ambient_run_triggers_id ON ambient_run_triggers (id, source, queue);
CREATE INDEX IF NOT EXISTS ambient_run_triggers_source
    ON ambient_run_triggers ((queue || '"' || source), (-run));
CREATE INDEX IF NOT EXISTS ambient_run_triggers_former ON ambient_run_triggers (former_run)
    WHERE former_run IS NOT NULL;

CREATE TABLE IF NOT EXISTS ambient_journal (
    run BIGINT NOT NULL,
    entry_key $name NOT NULL,
    revision BIGINT NOT NULL,
    -- `Entry`, as a JSON object of the fields that differ from their defaults.
    body TEXT NOT NULL,
    PRIMARY KEY (run, entry_key)
);
CREATE INDEX IF NOT EXISTS ambient_journal_revision ON ambient_journal ((run + 0), revision)
    WHERE revision > 0;

-- What parents and children have sent each other, and their queues have not taken in yet.
CREATE TABLE IF NOT EXISTS ambient_messages (
    seq $serial, queue $name NOT NULL, bytes BIGINT NOT NULL, body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS ambient_messages_queue ON ambient_messages (queue, (seq + 0));

CREATE TABLE IF NOT EXISTS ambient_signals (
    queue $name NOT NULL,
    sent_at DOUBLE PRECISION NOT NULL,
    -- Its queue and its tenant, with its name and with its id.
    topic $name NOT NULL,
    identity $name,
    bytes BIGINT NOT NULL,
    -- `SignalState`, as a JSON array.
    body TEXT NOT NULL,
    PRIMARY KEY (queue, sent_at)
);
CREATE INDEX IF NOT EXISTS ambient_signals_topic ON ambient_signals (topic, sent_at);
CREATE INDEX IF NOT EXISTS ambient_signals_id ON ambient_signals (identity)
    WHERE identity IS NOT NULL;

CREATE TABLE IF NOT EXISTS ambient_signal_waits (
    topic $name NOT NULL, run BIGINT NOT NULL, PRIMARY KEY (topic, run)
);
CREATE INDEX IF NOT EXISTS ambient_signal_waits_run ON ambient_signal_waits (run);

CREATE TABLE IF NOT EXISTS ambient_failures (
    seq $serial,
    run BIGINT NOT NULL,
    -- `FailedAttempt`, as a JSON array.
    failure TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS ambient_failures_run ON ambient_failures (run);

-- Workers that were found dead while they held more than one run, in any queues.
CREATE TABLE IF NOT EXISTS ambient_deaths (
    worker TEXT PRIMARY KEY, found_at DOUBLE PRECISION NOT NULL
);

CREATE TABLE IF NOT EXISTS ambient_tenants (
    queue $name NOT NULL,
    name $name NOT NULL,
    full_name TEXT NOT NULL,
    backlog BIGINT NOT NULL,
    ready BIGINT NOT NULL,
    running BIGINT NOT NULL,
    turn BIGINT,
    throttled_until DOUBLE PRECISION,
    ticket BIGINT NOT NULL,
    PRIMARY KEY (queue, name)
);
CREATE INDEX IF NOT EXISTS ambient_tenants_turn
    ON ambient_tenants (queue, turn) WHERE turn IS NOT NULL;
CREATE INDEX IF NOT EXISTS ambient_tenants_throttled
    ON ambient_tenants (queue, throttled_until, ticket)
    WHERE throttled_until IS NOT NULL;

-- The entries of `Window`: starts for throttles, tokens and money for budgets.
CREATE TABLE IF NOT EXISTS ambient_windows (
    queue $name NOT NULL,
    scope $name NOT NULL,
    total BIGINT NOT NULL,
    amount BIGINT NOT NULL,
    added_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (queue, scope, total)
);
CREATE INDEX IF NOT EXISTS ambient_windows_expiry ON ambient_windows (expires_at);

CREATE TABLE IF NOT EXISTS ambient_cursors (
    name $name PRIMARY KEY,
    value TEXT,
    holder BIGINT,
    held_until DOUBLE PRECISION
);

-- What a watch or a poll has already reported. `entry` is JSON: the whole key, and its value.
CREATE TABLE IF NOT EXISTS ambient_seen (
    source $name NOT NULL,
    key $name NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (source, key)
);

CREATE TABLE IF NOT EXISTS ambient_approvals (
    id $name PRIMARY KEY,
    run BIGINT NOT NULL,
    queue $name NOT NULL,
    ticket BIGINT NOT NULL,
    -- NULL once it is decided or withdrawn.
    open_until DOUBLE PRECISION,
    -- `ApprovalState`, as JSON.
    body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS ambient_approvals_run ON ambient_approvals (run);
CREATE INDEX IF NOT EXISTS ambient_approvals_open ON ambient_approvals (queue, ticket)
    WHERE open_until IS NOT NULL;

-- `ScheduleState`. The fields that ticks do not change are JSON.
CREATE TABLE IF NOT EXISTS ambient_schedules (
    queue $name NOT NULL,
    name $name NOT NULL,
    definition TEXT NOT NULL,
    cursor_at BIGINT NOT NULL,
    next_tick BIGINT,
    revision BIGINT NOT NULL,
    PRIMARY KEY (queue, name)
);
CREATE INDEX IF NOT EXISTS ambient_schedules_tick ON ambient_schedules (queue, next_tick)
    WHERE next_tick IS NOT NULL;

-- When a run of each schedule, or of each `CronTrigger`, last completed.
CREATE TABLE IF NOT EXISTS ambient_successes (
    queue $name NOT NULL, source $name NOT NULL, succeeded_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (queue, source)
);

CREATE TABLE IF NOT EXISTS ambient_sessions (
    ref $serial,
    app_name TEXT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    address TEXT NOT NULL,
    length BIGINT NOT NULL DEFAULT 0,
    updated_at DOUBLE PRECISION NOT NULL,
    -- When it expires: see `EXPIRES_BY_AGE` and `EXPIRES_AFTER_RUN`.
    per_trigger INTEGER NOT NULL,
    -- The run that last used the session. No other may, for as long as that run keeps this lease.
    trigger_seq BIGINT,
    trigger_lease BIGINT,
    UNIQUE (id, user_id, app_name)
);
CREATE INDEX IF NOT EXISTS ambient_sessions_user ON ambient_sessions ((app_name || '"' || user_id));
CREATE INDEX IF NOT EXISTS ambient_sessions_age
    ON ambient_sessions (updated_at) WHERE per_trigger = 1;

CREATE TABLE IF NOT EXISTS ambient_events (
    ref BIGINT NOT NULL REFERENCES ambient_sessions ON DELETE CASCADE,
    position BIGINT NOT NULL,
    invocation TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (ref, position)
);
CREATE INDEX IF NOT EXISTS ambient_events_invocation ON ambient_events (invocation);

CREATE TABLE IF NOT EXISTS ambient_state (
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (owner, name)
);

CREATE TABLE IF NOT EXISTS ambient_watermarks (name TEXT PRIMARY KEY, microseconds BIGINT NOT NULL);

-- PostgreSQL only: each open store's latest commit, in case the reply to it is lost.
CREATE TABLE IF NOT EXISTS ambient_commits (
    writer $number_key,
    committed BIGINT NOT NULL,
    refused BIGINT NOT NULL,
    written_at DOUBLE PRECISION NOT NULL
);

-- Where runs get their numbers: a sequence, or on SQLite a table with one row.
$run_numbers
"""
