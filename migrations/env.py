"""Runs inside the transaction that `journal.storage.versions.migrate` has opened."""

from alembic import context

from durable_agent.journal.schema import formats, tables

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=tables.metadata,
    version_table=formats.VERSION_TABLE,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
