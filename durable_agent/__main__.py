"""`python -m durable_agent`, which is the same as the `durable-agent` command."""

from durable_agent.cli import main

if __name__ == "__main__":
    main(prog_name="durable-agent")
