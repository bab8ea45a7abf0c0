"""Alembic's migrations of the journal, installed as `durable_agent.migrations`."""
