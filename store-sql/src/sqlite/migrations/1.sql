-- Times are microseconds since 1970, in UTC. UUIDs are text.

CREATE TABLE {migrations} (
    version INTEGER PRIMARY KEY,
    applied INTEGER NOT NULL
) STRICT;

-- An effect is applied, or claimed if it has a token.
CREATE TABLE {ledger} (
    queue      TEXT NOT NULL,
    effect_key TEXT NOT NULL,
    message_id TEXT NOT NULL,
    recorded   INTEGER NOT NULL,
    token      TEXT,
    expires    INTEGER,
    PRIMARY KEY (queue, effect_key)
) STRICT;

CREATE TABLE {keys} (
    queue         TEXT NOT NULL,
    sequence_key  TEXT NOT NULL,
    next_sequence INTEGER,
    PRIMARY KEY (queue, sequence_key)
) STRICT;

-- The indexes that begin with the queue are partial, so that each statement can use only its own.
CREATE TABLE {waiting} (
    position     INTEGER PRIMARY KEY AUTOINCREMENT,
    queue        TEXT NOT NULL,
    identity     TEXT NOT NULL,
    message_id   TEXT NOT NULL,
    effect_key   TEXT NOT NULL,
    sequence_key TEXT,
    state        TEXT NOT NULL,
    since        INTEGER NOT NULL,
    due          INTEGER,
    lease        TEXT,
    attempts     INTEGER NOT NULL,
    starts       INTEGER NOT NULL,
    deliveries   INTEGER NOT NULL,
    rank         INTEGER,
    wake_at      INTEGER,
    kind         TEXT NOT NULL,
    reason       TEXT,
    error        TEXT,
    owner        TEXT,
    message      BLOB NOT NULL,
    UNIQUE (identity, queue)
) STRICT;
CREATE INDEX {waiting_by_due} ON {waiting} (queue, due, position) WHERE due IS NOT NULL;
CREATE INDEX {waiting_by_line} ON {waiting} (queue, sequence_key, rank, position) WHERE rank IS NOT NULL;
CREATE INDEX {waiting_by_state} ON {waiting} (queue, state, position) WHERE state <> '';
CREATE INDEX {waiting_by_id} ON {waiting} (message_id);

CREATE TABLE {decisions} (
    position      INTEGER PRIMARY KEY,
    queue         TEXT NOT NULL,
    message_id    TEXT NOT NULL,
    decided       INTEGER NOT NULL,
    action        TEXT NOT NULL,
    reason        TEXT NOT NULL,
    skipped_gap   INTEGER NOT NULL,
    note          TEXT,
    replaced_body BLOB
) STRICT;
CREATE INDEX {decisions_by_id} ON {decisions} (queue, message_id);

-- There is one writer at a time, so positions rise in the order of the commits.
CREATE TABLE {outbox} (
    position       INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace      TEXT NOT NULL,
    queue          TEXT,
    sequence_key   TEXT,
    failures       INTEGER NOT NULL DEFAULT 0,
    deferred_until INTEGER,
    error          TEXT,
    message        BLOB NOT NULL
) STRICT;
CREATE INDEX {outbox_by_namespace} ON {outbox} (namespace);
CREATE INDEX {outbox_deferred} ON {outbox} (namespace, sequence_key, deferred_until)
    WHERE deferred_until IS NOT NULL;

-- The relay whose turn it is.
CREATE TABLE {turns} (
    namespace TEXT PRIMARY KEY,
    token     TEXT NOT NULL,
    expires   INTEGER NOT NULL
) STRICT;
