"""Writes and reads the recording in an export file. Its secrets are hidden, as in the rest of the export."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from durable_agent import credentials, transcript
from durable_agent.checks import require
from durable_agent.entries import CallEntry, Entry, NoteEntry, PromptEntry, ReplyEntry
from durable_agent.errors import InvalidInputError, JournalError, RunConflictError, RunNotFoundError
from durable_agent.journal.api import Journal, store_of
from durable_agent.journal.queries import details, recordings
from durable_agent.journal.queries.recordings import RecordedRun, Recording
from durable_agent.text import storable, to_json

_FORMAT = 1
_TYPES: dict[str, type[Entry]] = {"prompt": PromptEntry, "model": ReplyEntry, "tool": CallEntry}
_FIELDS = frozenset((
    *("kind", "run_id", "seq", "content", "data", "input_tokens", "output_tokens", "cached_tokens", "cost"),
    *("tool", "args", "proposed", "secrets", "defaults", "call_id", "step", "blocks", "child", "effect", "attempts"),
    *("questioned", "category", "format", "result_at", "original_run_id", "original_seq", "undo", "undoes"),
    *("start_seq", "end_seq", "duration_ms"),
))  # fmt: skip
"""The fields of an entry that are exported. They are listed so that a new column cannot leak a secret unnoticed."""
_AGAIN = "Write it again with `durable-agent export RUN -o FILE`."


def exported(journal: Journal, run_id: str) -> dict[str, Any]:
    """Return a run's recording as JSON values. For a run that cannot be replayed, return the reason in its place."""
    try:
        recording = store_of(journal).read(recordings.recording, run_id, ...)
    except RunConflictError as refusal:
        return {"format": _FORMAT, "refused": str(refusal)}
    runs = [run._asdict() | {"entries": [_written(_hidden(each)) for each in run.entries]} for run in recording.runs]
    everything = (*recording.earlier, *(entry for run in recording.runs for entry in run.entries))
    secrets = [secret for entry in everything if entry.kind == "tool" for secret in _secrets_of(entry)]
    earlier = _without(list(map(_hidden, recording.earlier)), secrets)
    whole = recording._asdict() | {"runs": runs, "earlier": list(map(_written, earlier)), "hides_secrets": True}
    return {"format": _FORMAT, **whole}


def read(path: str | os.PathLike[str]) -> Recording:
    """Return the recording in an export file.

    Raises `InvalidInputError` if the file is unreadable, damaged or not an export, and `RunConflictError` if its run
    could not be replayed when it was exported.
    """
    require(isinstance(path, str | os.PathLike), "file", "the path of a file from `durable-agent export`", path)
    try:
        export = json.loads(Path(path).expanduser().read_bytes())  # Given bytes, it reads UTF-16 and a BOM too.
    except FileNotFoundError as error:
        raise InvalidInputError(
            f"The file {path} cannot be read: {error.strerror}. Check the path, or if it is the id of a run, "
            "leave out --file (in Python, pass run_id and journal)."
        ) from None
    except OSError as error:
        raise InvalidInputError(f"The file {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not JSON, or has been cut short ({error}). {_AGAIN}") from None
    if not (isinstance(export, dict) and isinstance(section := export.get("recording"), dict)):
        is_run = isinstance(export, dict) and "timeline" in export
        what = "comes from `show --json` or from an older version" if is_run else "is not the export of a run"
        raise InvalidInputError(f"{path} {what}, so it has no recording to replay. {_AGAIN}")
    if section.get("format") != _FORMAT:
        raise InvalidInputError(
            f"{path} has the format {section.get('format')!r}, and this version reads {_FORMAT}. {_AGAIN}"
        )
    if "refused" in section:
        raise RunConflictError(f"{path} has no recording. {section['refused']}")
    try:
        return _recording(section)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        raise InvalidInputError(
            f"The recording in {path} has been damaged: a part is missing or wrong. {_AGAIN}"
        ) from None


@contextmanager
def suggested(names: Sequence[str], remedy: str) -> Iterator[None]:
    """Add `remedy` to the error for a missing run or journal, if one of the run ids in `names` is a file's path."""
    try:
        yield
    except (RunNotFoundError, JournalError) as error:
        if path := next((name for name in names if os.path.isfile(os.path.expanduser(name))), None):
            error.args = (f"{error} {path} is a file. To replay a file from export, {remedy}.",)
        raise


def _recording(section: dict[str, Any]) -> Recording:
    runs = [
        _checked(RecordedRun, run | {"entries": []})._replace(entries=list(map(_entry, run["entries"])))
        for run in section["runs"]
    ]
    calls = [entry for run in runs for entry in run.entries if entry.kind == "tool"]
    if {call.child for call in calls if call.child} != {run.run_id for run in runs[1:]}:
        raise ValueError("A sub-agent's run is missing.")
    for run in runs:
        transcript.messages_of(run.entries)
        transcript.total_usage(run.entries)
        has_end = any(entry.kind in ("model", "output") for entry in run.entries)
        if run.entries[0].kind != "prompt" or (run.status == "completed" and not has_end):
            raise ValueError("A run lacks its start or its end.")
    facts: dict[str, Any] = {name: section[name] for name in Recording._fields} | {"runs": [], "earlier": []}
    recording: Recording = _checked(Recording, facts)
    transcript.workflow_arguments(runs[0].entries[0])
    return recording._replace(runs=runs, earlier=list(map(_entry, section["earlier"])))


def _entry(fields: dict[str, Any]) -> Entry:
    entry: Entry = _checked(_TYPES.get(fields["kind"], NoteEntry), fields)
    for name in ("args", "proposed", "data", "defaults", "secrets", "blocks", "undoes"):
        json.loads(fields.get(name) or "{}")
    return entry


def _checked(kind: type, fields: dict[str, Any]) -> Any:
    return _adapter(kind).validate_python(fields)


@functools.cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter  # It is imported late, since writing an export does not need it.

    return TypeAdapter(kind)


def _written(entry: Entry) -> dict[str, Any]:
    """Return the exported fields of an entry, without those that have their default value."""
    defaults = entry._field_defaults | {"kind": None}
    return {
        name: value for name, value in entry._asdict().items() if name in _FIELDS and value != defaults.get(name, ...)
    }


def _secrets_of(call: CallEntry) -> list[str]:
    return [secret for args in {call.args, call.as_proposed} for secret in transcript.shown(args, call.secrets)[1]]


def _hidden(entry: Entry) -> Entry:
    """Return the entry without its secrets."""
    if entry.kind == "model":
        # Only the model provider can read this data, and it may quote any call's arguments.
        return entry._replace(data=None)
    if entry.kind == "tool":
        return _hidden_call(entry)
    if not entry.data:
        return entry
    data = json.loads(entry.data)
    if entry.kind == "output":
        data = {"output": transcript.shown_output(data)}
    elif "workflow" in data:
        data = {"workflow": data["workflow"], "args": transcript.quoted(data["args"], data["secrets"]), "secrets": None}
    elif "history" in data:
        data["history"] = details.shown_history(data["history"])
    return entry._replace(data=storable(to_json(data)))


def _hidden_call(call: CallEntry) -> CallEntry:
    """Return the call without its secrets and without its effect's key.

    The key is a hash of the arguments, so a guess at a secret could be checked against it.
    """
    secrets, content = _secrets_of(call), call.content or ""
    preface, result = credentials.remove([content[: call.result_at], content[call.result_at :]], secrets)
    form = call.format
    if secrets and form == "json":
        try:
            json.loads(result)
        except ValueError:  # The secret was a JSON number, so hiding it has broken the JSON.
            form = "text"
    return call._replace(
        args=transcript.quoted(call.args, call.secrets),
        proposed=call.proposed and transcript.quoted(call.proposed, call.secrets),
        content=call.content and preface + result,
        result_at=len(preface),
        format=form,
        data=call.data and to_json(credentials.remove(json.loads(call.data), secrets)),
        effect=call.effect and "yes",
    )


def _without(entries: Sequence[Entry], secrets: Sequence[str]) -> Sequence[Entry]:
    """Remove these secrets from the entries of the thread's earlier runs.

    No other part of an export has those entries, so they must not reveal a secret that the rest hides.
    """
    if not secrets:
        return entries
    said = [
        {name: text for name in ("args", "proposed", "data") if (text := getattr(each, name, None))} for each in entries
    ]
    parsed = [{name: json.loads(text) for name, text in texts.items()} for texts in said]
    contents = credentials.remove([getattr(entry, "content", None) for entry in entries], secrets)
    found = []
    for entry, content, was, now in zip(entries, contents, parsed, credentials.remove(parsed, secrets), strict=True):
        changes: dict[str, Any] = {name: to_json(now[name]) for name in now if now[name] != was[name]}
        found.append(entry._replace(**changes, **({"content": content} if content else {})))
    return found
