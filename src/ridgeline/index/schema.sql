-- Operations, workloads, implementations, protocols, environments and runs, in normal form.
CREATE TABLE IF NOT EXISTS manifests (
    digest TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    slug TEXT NOT NULL,
    extra TEXT NOT NULL,  -- JSON that came beside the manifest: tags, project, a page's captions
    body TEXT NOT NULL,
    checksum INTEGER
);
CREATE UNIQUE INDEX IF NOT EXISTS operation_slugs ON manifests (slug) WHERE kind = 'OperationSpec';

CREATE TABLE IF NOT EXISTS projects (slug TEXT PRIMARY KEY, body TEXT NOT NULL, checksum INTEGER);
CREATE TABLE IF NOT EXISTS sources (slug TEXT PRIMARY KEY, body TEXT NOT NULL, checksum INTEGER);
CREATE TABLE IF NOT EXISTS artifacts (digest TEXT PRIMARY KEY, body TEXT NOT NULL, checksum INTEGER);

-- What is known of a run beside its manifest.
CREATE TABLE IF NOT EXISTS arrivals (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL,
    uid TEXT NOT NULL,
    published TEXT,
    measured_here INTEGER NOT NULL,
    source TEXT,
    checksum INTEGER
);

-- Derived, like boards and search: repair.py can make all three again from the other tables.
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE REFERENCES manifests,
    uid TEXT NOT NULL UNIQUE,
    grp TEXT NOT NULL,
    implementation TEXT NOT NULL,
    workload TEXT NOT NULL,
    status TEXT NOT NULL,
    metric TEXT NOT NULL,
    value NUMERIC,
    low INTEGER,
    high INTEGER,
    native INTEGER NOT NULL,
    observed TEXT NOT NULL,  -- padded, so that it sorts
    published TEXT,
    measured_here INTEGER NOT NULL,
    source TEXT,
    -- From listing.py: what lists show, rewritten when a missing manifest arrives.
    comparison_key TEXT,
    documented INTEGER,
    sort_key TEXT,
    labels TEXT,
    -- From ranking.py, rewritten when the group changes.
    evidence TEXT,
    exclusions TEXT,
    profile TEXT,
    rank INTEGER,
    position INTEGER,
    record INTEGER,  -- counts the group's records from 1
    checksum INTEGER
);
CREATE INDEX IF NOT EXISTS runs_by_group ON runs (grp, position);
CREATE INDEX IF NOT EXISTS runs_by_name ON runs (sort_key, position);
CREATE INDEX IF NOT EXISTS runs_by_time ON runs (observed, uid);
CREATE INDEX IF NOT EXISTS runs_by_key ON runs (comparison_key);
CREATE INDEX IF NOT EXISTS runs_by_workload ON runs (workload);
CREATE INDEX IF NOT EXISTS runs_by_implementation ON runs (implementation);
CREATE INDEX IF NOT EXISTS records ON runs (grp, record) WHERE record IS NOT NULL;

-- A row per group, from ranking.py.
CREATE TABLE IF NOT EXISTS boards (
    grp TEXT PRIMARY KEY,
    total INTEGER NOT NULL,
    ranked INTEGER NOT NULL,
    records INTEGER NOT NULL,
    best NUMERIC,
    leader TEXT,
    runner_up TEXT,
    checksum INTEGER
);

-- A row per run, of terms that terms.py has already split and folded.
CREATE VIRTUAL TABLE IF NOT EXISTS search USING fts5 (
    terms, tokenize = "ascii tokenchars ':=._-'", detail = none, columnsize = 0
);

-- The audit trail, and the only place that says a run is retracted or superseded.
CREATE TABLE IF NOT EXISTS corrections (
    run TEXT NOT NULL REFERENCES runs (digest),
    grp TEXT NOT NULL,
    action TEXT NOT NULL CHECK (action IN ('retract', 'supersede')),
    successor TEXT REFERENCES runs (digest),  -- the correcting run if known, or the leader that a retraction left
    reason TEXT NOT NULL,
    actor TEXT NOT NULL,
    at TEXT NOT NULL,
    checksum INTEGER
);
CREATE UNIQUE INDEX IF NOT EXISTS one_retraction ON corrections (run) WHERE action = 'retract';
CREATE UNIQUE INDEX IF NOT EXISTS one_original ON corrections (successor) WHERE action = 'supersede';
CREATE INDEX IF NOT EXISTS corrections_by_run ON corrections (run);
CREATE INDEX IF NOT EXISTS corrections_by_group ON corrections (grp, at);

-- Attestations and issue reports.
CREATE TABLE IF NOT EXISTS notes (
    id TEXT PRIMARY KEY,
    run TEXT NOT NULL REFERENCES runs (digest),
    type TEXT NOT NULL CHECK (type IN ('attestation', 'issue')),
    body TEXT NOT NULL,
    state TEXT,  -- an issue's: open, resolved or dismissed
    at TEXT NOT NULL,
    checksum INTEGER
);
CREATE INDEX IF NOT EXISTS notes_by_run ON notes (run, at);
