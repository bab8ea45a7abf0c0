"""The wording of errors about a type that JSON cannot express, which arguments, results and answers share."""

REMEDY = "Use JSON types, dataclasses or pydantic models, and pass live objects as deps through a ToolContext."


def reason(error: Exception) -> str:
    """Return the first sentence of pydantic's error. The rest advises settings that would not help here."""
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
