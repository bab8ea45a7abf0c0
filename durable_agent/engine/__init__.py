"""The loop, and the life of one call. It asks the policy, through the journal, and does what it is told."""
