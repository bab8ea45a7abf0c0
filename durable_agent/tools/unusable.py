"""The words for a type that JSON cannot express, which are the same for an argument, a result and an answer."""

REMEDY = "Use JSON types, dataclasses or pydantic models, and pass live objects as deps through a ToolContext."


def reason(error: Exception) -> str:
    """The first sentence of pydantic's complaint. The rest advises settings that would not help here."""
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
