"""Every way of using the engine, timed small and large."""
