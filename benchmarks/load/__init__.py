"""A worker under load, and upkeep beside live runs, each at one size and at ten times that."""
