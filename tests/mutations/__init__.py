"""Takes one rule at a time out of the engine, in memory, to show that the tests notice."""
