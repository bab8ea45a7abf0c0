"""Processes that share a journal are killed and frozen at random. A gateway's own ledger says what happened."""
