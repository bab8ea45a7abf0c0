"""Alembic's migrations of the journal, installed as `durable_agent.migrations`.

They bring an existing journal up to date. A new journal is created directly from `journal/schema/tables.py`.
"""
