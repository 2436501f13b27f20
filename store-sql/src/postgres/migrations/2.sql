-- People write this table. With no kind a row is an internal queue; with no queue, it is named after its kind.
CREATE TABLE {topology} (
    namespace      text COLLATE "C" NOT NULL DEFAULT 'onceq',
    system         text COLLATE "C" NOT NULL,
    queue          text COLLATE "C" NOT NULL DEFAULT '',
    kind           text COLLATE "C" NOT NULL DEFAULT '',
    ordered        boolean NOT NULL DEFAULT false,
    existing       text,
    existing_group text,
    remove         boolean NOT NULL DEFAULT false,
    PRIMARY KEY (namespace, system, queue, kind),
    CONSTRAINT queue_must_differ_from_kind CHECK (queue <> kind),
    CONSTRAINT group_needs_existing CHECK (existing_group IS NULL OR existing IS NOT NULL)
);

-- Only reconcilers write this one.
CREATE TABLE {topology_state} (
    namespace text COLLATE "C" PRIMARY KEY,
    version   bigint NOT NULL,
    state     text COLLATE "C"
);
