"""The parts of the adapter that import Pydantic AI."""
