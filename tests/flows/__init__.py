"""Random workflows that are killed, changed and undone. A provider's ledger and the app's table say what happened."""
