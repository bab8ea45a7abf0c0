"""The journal: its schema, its transitions, the thread that commits them, and who is alive."""
