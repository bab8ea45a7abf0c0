"""A shop whose runs are recorded, and then replayed under other scripts."""

from contextlib import suppress
from decimal import Decimal

from durable_agent import Agent, RunPausedError, tool
from durable_agent.testing import ScriptedModel, call

LOOK, REFUND, MAIL = call("look", order="A"), call("refund", order="A", amount=40), call("mail", to="ann")


class Shop:
    """`options` are those of its refund."""

    def __init__(self, **options):
        self.done = done = []

        @tool(side_effect=False)
        def look(order: str):
            return f"{order} has {len(done)} changes"

        @tool(**options)
        def refund(order: str, amount: Decimal, currency: str = "USD", password: str = ""):
            done.append("refund")
            return f"RF-{len(done)}"

        @tool
        def mail(to: str):
            done.append("mail")
            return "sent"

        self.tools = self.look, self.refund, self.mail = look, refund, mail

    def agent(self, *script, tools=None, name="shop", **settings):
        """Its model keeps the messages of each request in `heard`."""
        heard, scripted = [], ScriptedModel(script)

        async def listen(request):
            heard.append(request.messages)
            return await scripted.complete(request)

        model = ScriptedModel(listen)
        model.heard = heard
        return Agent(name=name, model=model, tools=self.tools if tools is None else tools, **settings)


def record(agent, journal, run_id="run", **keywords):
    """Returns the questions at which the run has paused, if any."""
    with suppress(RunPausedError):
        agent.run_sync(
            run_id=run_id, journal=journal, **({"prompt": "Help."} if isinstance(agent, Agent) else {}) | keywords
        )
    return journal.pending(run_id)


def replay(agent, journal, run_id="run", **keywords):
    return agent.replay_sync(run_id=run_id, journal=journal, **keywords)


def said(result):
    assert (result.error, result.verdict) == (None, "changed" if result.differences else "same"), str(result)
    return list(map(str, result.differences))


def told(agent):
    """What the model read in its last request."""
    return [message["content"] for message in agent.model.heard[-1] if message["role"] in ("user", "tool")]
