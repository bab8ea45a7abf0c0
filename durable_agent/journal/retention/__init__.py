"""Copying the journal, and removing from it what is no longer wanted."""
