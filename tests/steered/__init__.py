"""A state machine in which people steer runs: they send messages, change arguments and answer a tool's questions."""
