-- Written by: python -m durable_agent.journal.schema.tables
CREATE TABLE attempts (
	run_id TEXT NOT NULL,
	seq INTEGER NOT NULL,
	number INTEGER NOT NULL,
	started_at TEXT NOT NULL,
	after_backoff INTEGER DEFAULT 0 NOT NULL,
	ending TEXT,
	duration_ms BIGINT,
	PRIMARY KEY (run_id, seq, number)
)
 WITHOUT ROWID;
CREATE TABLE deliveries (
	run_id TEXT NOT NULL,
	name TEXT NOT NULL,
	delivered_at TEXT NOT NULL,
	format TEXT,
	result TEXT,
	PRIMARY KEY (run_id, name)
);
CREATE TABLE encryption (
	secret TEXT NOT NULL,
	PRIMARY KEY (secret)
)
 WITHOUT ROWID;
CREATE TABLE entries (
	run_id TEXT NOT NULL,
	seq INTEGER NOT NULL,
	kind TEXT NOT NULL,
	tool TEXT,
	call_id TEXT,
	category TEXT,
	format TEXT,
	result_at INTEGER DEFAULT 0 NOT NULL,
	attempts INTEGER DEFAULT 0 NOT NULL,
	work TEXT,
	generation INTEGER,
	approved TEXT,
	input_tokens INTEGER DEFAULT 0 NOT NULL,
	output_tokens INTEGER DEFAULT 0 NOT NULL,
	cached_tokens INTEGER DEFAULT 0 NOT NULL,
	cost TEXT,
	start_seq INTEGER,
	end_seq INTEGER,
	started_at TEXT,
	duration_ms BIGINT,
	args TEXT,
	data TEXT,
	content TEXT,
	defaults TEXT,
	waived INTEGER DEFAULT 0 NOT NULL,
	secrets TEXT,
	estimated_tokens INTEGER DEFAULT 0 NOT NULL,
	unreadable TEXT,
	unseen TEXT,
	child TEXT,
	original_run_id TEXT,
	original_seq INTEGER,
	waiting INTEGER DEFAULT 0 NOT NULL,
	erased INTEGER DEFAULT 0 NOT NULL,
	questioned INTEGER DEFAULT 0 NOT NULL,
	step TEXT,
	blocks TEXT,
	received TEXT,
	undo_mark BIGINT,
	undo_near BIGINT,
	undo_facts TEXT,
	undo TEXT,
	undoes TEXT,
	proposed TEXT,
	approved_by TEXT,
	confirmed_ms BIGINT,
	origin TEXT,
	PRIMARY KEY (run_id, seq)
);
CREATE TABLE journal_version (
	version_num TEXT NOT NULL,
	PRIMARY KEY (version_num)
)
 WITHOUT ROWID;
CREATE TABLE origins (
	id INTEGER NOT NULL,
	digest TEXT NOT NULL,
	model TEXT,
	host TEXT,
	instructions TEXT,
	schemas TEXT,
	content TEXT,
	PRIMARY KEY (id)
);
CREATE TABLE questions (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	run_id TEXT NOT NULL,
	seq INTEGER NOT NULL,
	reason TEXT NOT NULL,
	work TEXT,
	idempotency_key TEXT,
	detail TEXT NOT NULL,
	asked_at TEXT NOT NULL,
	decision TEXT,
	message TEXT,
	note TEXT,
	decided_by TEXT,
	decided_at TEXT,
	announced INTEGER DEFAULT 0 NOT NULL,
	announcer TEXT,
	covers TEXT
);
CREATE TABLE releases (
	id INTEGER NOT NULL,
	run_id TEXT NOT NULL,
	seq INTEGER NOT NULL,
	tenant TEXT,
	tool TEXT NOT NULL,
	idempotency_key TEXT NOT NULL,
	released_by TEXT,
	note TEXT,
	released_at TEXT NOT NULL,
	PRIMARY KEY (id)
);
CREATE TABLE runs (
	id INTEGER NOT NULL,
	run_id TEXT NOT NULL,
	status TEXT NOT NULL,
	agent TEXT,
	thread_id TEXT,
	tenant TEXT,
	metadata TEXT NOT NULL,
	owner TEXT,
	error TEXT,
	created_at TEXT NOT NULL,
	updated_at TEXT NOT NULL,
	thread_key TEXT,
	kind TEXT DEFAULT 'agent' NOT NULL,
	parent_run_id TEXT,
	root_run_id TEXT,
	epoch INTEGER DEFAULT 0 NOT NULL,
	last_seq INTEGER DEFAULT 0 NOT NULL,
	had_deps INTEGER DEFAULT 0 NOT NULL,
	due_at TEXT,
	crashes INTEGER DEFAULT 0 NOT NULL,
	failures INTEGER DEFAULT 0 NOT NULL,
	removed TEXT,
	removed_seq INTEGER DEFAULT 0 NOT NULL,
	reply_seq INTEGER DEFAULT 0 NOT NULL,
	tools TEXT,
	title TEXT,
	search TEXT,
	due_at_once INTEGER DEFAULT 0 NOT NULL,
	has_unknown INTEGER DEFAULT 0 NOT NULL,
	restored INTEGER DEFAULT 0 NOT NULL,
	stranded INTEGER DEFAULT 0 NOT NULL,
	asleep INTEGER DEFAULT 0 NOT NULL,
	undoing INTEGER DEFAULT 0 NOT NULL,
	unread INTEGER DEFAULT 0 NOT NULL,
	forked_from TEXT,
	forked_at INTEGER,
	lineage TEXT,
	version BIGINT DEFAULT 1 NOT NULL,
	PRIMARY KEY (id)
);
CREATE TABLE unshared_calls (
	run_id TEXT NOT NULL,
	call_run_id TEXT NOT NULL,
	call_seq INTEGER NOT NULL,
	tool TEXT NOT NULL,
	waived INTEGER DEFAULT 0 NOT NULL,
	reused INTEGER DEFAULT 0 NOT NULL,
	PRIMARY KEY (run_id, call_run_id, call_seq)
)
 WITHOUT ROWID;
CREATE TABLE waiters (
	run_id TEXT NOT NULL,
	seq INTEGER NOT NULL,
	question_id BIGINT NOT NULL,
	PRIMARY KEY (run_id, seq, question_id)
)
 WITHOUT ROWID;
CREATE TABLE waits (
	run_id TEXT NOT NULL,
	seq INTEGER NOT NULL,
	name TEXT,
	until TEXT,
	since TEXT NOT NULL,
	format TEXT,
	result TEXT,
	root_run_id TEXT,
	PRIMARY KEY (run_id, seq)
)
 WITHOUT ROWID;
CREATE TABLE work (
	"key" TEXT NOT NULL,
	scope TEXT NOT NULL,
	state TEXT NOT NULL,
	generation INTEGER DEFAULT 0 NOT NULL,
	attempt INTEGER DEFAULT 0 NOT NULL,
	run_id TEXT,
	seq INTEGER,
	done_run_id TEXT,
	done_seq INTEGER,
	doubted INTEGER DEFAULT 0 NOT NULL,
	first_at TEXT,
	safe_until TEXT,
	deadline TEXT,
	ended_at TEXT,
	owner TEXT,
	why TEXT,
	defaults TEXT,
	mark BIGINT,
	values_mark BIGINT,
	traits TEXT,
	receipt TEXT,
	version BIGINT DEFAULT 1 NOT NULL,
	PRIMARY KEY ("key")
)
 WITHOUT ROWID;
CREATE TABLE writers (
	owner TEXT NOT NULL,
	since TEXT NOT NULL,
	commits BIGINT DEFAULT 0 NOT NULL,
	PRIMARY KEY (owner)
)
 WITHOUT ROWID;
CREATE INDEX calls_by_undo_mark ON entries (undo_mark) WHERE undo_mark IS NOT NULL;
CREATE INDEX calls_by_undo_near ON entries (undo_near) WHERE undo_near IS NOT NULL;
CREATE UNIQUE INDEX one_open_question_per_call ON questions (run_id, seq) WHERE decision IS NULL;
CREATE INDEX open_doubts ON questions (work) WHERE decision IS NULL AND reason = 'unknown-outcome';
CREATE INDEX origins_by_digest ON origins (digest);
CREATE INDEX origins_by_instructions ON origins (instructions) WHERE instructions IS NOT NULL;
CREATE INDEX origins_by_schemas ON origins (schemas) WHERE schemas IS NOT NULL;
CREATE INDEX questions_by_call ON questions (run_id, seq);
CREATE INDEX questions_to_announce ON questions (id) WHERE decision IS NULL AND announced = 0;
CREATE INDEX releases_by_run ON releases (run_id);
CREATE INDEX replies_by_origin ON entries (origin) WHERE origin IS NOT NULL;
CREATE INDEX runs_at_top_of_thread ON runs (thread_key, root_run_id, id) WHERE thread_key IS NOT NULL AND root_run_id IS NULL;
CREATE INDEX runs_by_due_at ON runs (due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX runs_by_lineage ON runs (lineage, root_run_id) WHERE lineage IS NOT NULL;
CREATE INDEX runs_by_parent ON runs (parent_run_id) WHERE parent_run_id IS NOT NULL;
CREATE UNIQUE INDEX runs_by_run_id ON runs (run_id);
CREATE INDEX runs_by_status ON runs (status, id, tenant, removed);
CREATE INDEX runs_by_thread ON runs (thread_key, id) WHERE thread_key IS NOT NULL;
CREATE INDEX runs_due_at_once ON runs (due_at) WHERE due_at_once = 1 AND due_at IS NOT NULL;
CREATE INDEX runs_due_by_tenant ON runs (tenant, due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX runs_forked_in_thread ON runs (thread_key) WHERE lineage = run_id;
CREATE INDEX runs_held_in_thread ON runs (thread_key) WHERE thread_key IS NOT NULL AND owner IS NOT NULL;
CREATE INDEX runs_open_in_thread ON runs (thread_key, root_run_id, status) WHERE thread_key IS NOT NULL AND (status <> 'completed' OR has_unknown = 1);
CREATE INDEX runs_stranded ON runs (id) WHERE stranded = 1;
CREATE INDEX runs_taken ON runs (status, agent, kind) WHERE status = 'running' AND due_at IS NULL;
CREATE INDEX runs_unfinished_in_thread ON runs (thread_key, id) WHERE thread_key IS NOT NULL AND (status = 'running' OR due_at IS NOT NULL);
CREATE INDEX steps_by_end ON entries (run_id, end_seq) WHERE step IS NOT NULL;
CREATE INDEX unusual_entries ON entries (run_id) WHERE category <> 'ok' OR original_run_id IS NOT NULL OR kind = 'attempt-failed';
CREATE INDEX waiters_by_question ON waiters (question_id);
CREATE INDEX waits_in_tree ON waits (root_run_id, name);
CREATE INDEX work_by_mark ON work (mark);
CREATE INDEX work_by_values_mark ON work (values_mark) WHERE values_mark IS NOT NULL;
CREATE INDEX work_of_format_1 ON work (scope) WHERE traits IS NULL;
CREATE VIEW effects AS
        SELECT e.run_id, e.seq, r.tenant, e.tool, CASE e.erased WHEN 0 THEN CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.args END END AS args,
            CASE WHEN e.format IS NOT NULL THEN substr(CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.content END, e.result_at + 1) END AS result,
            CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN substr(e.work, 1, 48) END || '-' || e.generation AS idempotency_key,
            strftime('%Y-%m-%dT%H:%M:%fZ', e.started_at, (e.confirmed_ms / 1000.0) || ' seconds') AS finished_at,
            e.approved_by, coalesce(e.undo, '') = 'undone' AS undone
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.confirmed_ms IS NOT NULL;
CREATE VIEW in_flight AS
        SELECT e.run_id, e.seq, e.tool, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.args END AS args,
            CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN substr(w.key, 1, 48) END || '-' || w.generation AS idempotency_key,
            w.owner, e.started_at, w.state, w.deadline, r.tenant
        FROM runs r
        CROSS JOIN entries e
        CROSS JOIN work w
        WHERE r.status IN ('running', 'paused', 'failed', 'cancelled')
            AND e.run_id = r.run_id AND e.seq > r.reply_seq AND e.category IS NULL
            AND w.key = e.work AND w.run_id = e.run_id AND w.seq = e.seq
            AND w.state IN ('executing', 'overdue', 'doubt');
CREATE VIEW pending AS
        SELECT q.id, q.run_id, q.seq, r.agent, r.thread_id, r.tenant, e.tool, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.args END AS args,
            q.reason, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN q.idempotency_key END AS idempotency_key, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN q.detail END AS detail,
            q.asked_at, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.step END AS step
        FROM questions q
        JOIN runs r ON r.run_id = q.run_id
        JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq
        WHERE q.decision IS NULL;
CREATE VIEW timeline AS
        SELECT e.run_id, e.seq, e.kind, e.tool, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.args END AS args,
            CASE
                WHEN e.kind <> 'tool' OR e.category IS NOT NULL THEN 'done'
                ELSE coalesce(
                    (SELECT 'waiting' FROM waits w WHERE w.run_id = e.run_id AND w.seq = e.seq),
                    (SELECT CASE w.state WHEN 'executing' THEN 'in-flight' ELSE 'in-doubt' END
                     FROM work w WHERE w.key = e.work AND w.state IN ('executing', 'overdue', 'doubt')),
                    (SELECT 'awaiting-approval'
                     FROM questions q WHERE q.run_id = e.run_id AND q.seq = e.seq AND q.decision IS NULL),
                    CASE e.attempts WHEN 0 THEN 'not-started' ELSE 'started' END)
            END AS status,
            e.category, CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.content END AS content, CASE e.kind WHEN 'tool' THEN e.attempts END AS attempts,
            e.started_at, e.duration_ms, e.input_tokens, e.output_tokens, e.cached_tokens, e.cost,
            CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN e.step END AS step
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.kind IN ('prompt', 'model', 'tool') AND r.removed IS NULL;
CREATE VIEW waiting AS
        SELECT w.run_id, w.seq, r.tenant, e.tool, w.name, w.until, w.since
        FROM runs r
        JOIN waits w ON w.run_id = r.run_id
        JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq
        WHERE r.status IN ('running', 'paused', 'failed') AND e.category IS NULL
            AND (w.name IS NOT NULL OR w.until IS NOT NULL);
INSERT INTO journal_version VALUES ('0002');
