"""Adapters for other libraries. Each needs its extra, so none is imported here."""
