"""Alembic's entry point, which `journal.storage.versions.migrate` runs inside an open transaction."""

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
