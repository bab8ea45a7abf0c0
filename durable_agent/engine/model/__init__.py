"""What a model is sent, and how its reply is read. Start with `asking.py`.

The clients that talk to model providers are in `durable_agent.models`.

    asking.py     Gets one reply from the model.
    prompts.py    Checks a run's prompt, attachments and imported history.
    history.py    Builds the history from the run's entries, and compacts it.
    digest.py     Summarises the messages that a compaction leaves out.
    omissions.py  Leaves out what a provider has rejected.
    turns.py      Puts messages in the form that every provider accepts.
    answers.py    Tells an answer from thinking, and from a tool call written as text.
    output.py     Reads an answer into the output type.
    origins.py    Records which model, instructions and tools produced a reply.
"""
