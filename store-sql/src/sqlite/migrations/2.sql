-- People write this table. With no kind a row is an internal queue; with no queue, it is named after its kind.
CREATE TABLE {topology} (
    namespace      TEXT NOT NULL DEFAULT 'onceq',
    system         TEXT NOT NULL,
    queue          TEXT NOT NULL DEFAULT '',
    kind           TEXT NOT NULL DEFAULT '',
    ordered        INTEGER NOT NULL DEFAULT 0,
    existing       TEXT,
    existing_group TEXT,
    remove         INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (namespace, system, queue, kind),
    CONSTRAINT queue_must_differ_from_kind CHECK (queue <> kind),
    CONSTRAINT group_needs_existing CHECK (existing_group IS NULL OR existing IS NOT NULL)
) STRICT;

-- Only reconcilers write this one.
CREATE TABLE {topology_state} (
    namespace TEXT PRIMARY KEY,
    version   INTEGER NOT NULL,
    state     TEXT
) STRICT;
