"""A nightly job mails 500 invoices and is killed three times. No customer gets two mails.

pip install aiosmtpd
python examples/invoices.py
"""

import asyncio
import os
import signal
import smtplib
import sys
import tempfile
from collections import Counter
from decimal import Decimal
from email.message import EmailMessage
from pathlib import Path
from typing import Any

from durable_agent import Journal, SideEffectRetryBlockedError, ToolContext, run_tool, tool

INVOICES = [
    {"number": n, "to": f"customer{n}@example.com", "total": Decimal(n) + Decimal("0.99")} for n in range(1, 501)
]


# The job


@tool(idempotency_key="number", idempotency_window="cross-run")
def mail_invoice(number: int, to: str, total: Decimal, ctx: ToolContext[smtplib.SMTP]) -> str:
    """Mail an invoice. SMTP has no idempotency keys, so a second try would be a second mail."""
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "billing@example.com", to, f"Invoice {number}"
    message.set_content(f"Please pay ${total}.")
    ctx.deps.send_message(message)
    return "sent"


async def job(path: str, port: int, die_after: int) -> None:
    """It keeps no list of its own. Every start goes through all the invoices."""
    done = 0
    with Journal(path) as journal, smtplib.SMTP("127.0.0.1", port, "localhost") as smtp:
        for invoice in INVOICES:
            run_id = f"invoice-{invoice['number']}"
            try:
                done += (await run_tool(mail_invoice, invoice, run_id=run_id, journal=journal, deps=smtp)).usable
            except SideEffectRetryBlockedError:
                print(f"  {run_id} is in doubt, and is left for a person", flush=True)
            if invoice["number"] == die_after:
                os.kill(os.getpid(), signal.SIGKILL)
    print(f"  the job ends with {done} invoices done")


# The mail server, and the bad luck


class MailServer:
    def __init__(self) -> None:
        self.received: Counter[str] = Counter()
        self.job: asyncio.subprocess.Process | None = None

    async def handle_DATA(self, server: object, session: object, envelope: Any) -> str:
        self.received.update(envelope.rcpt_tos)
        if self.job and envelope.rcpt_tos == ["customer150@example.com"]:
            self.job.kill()  # The mail is accepted, and the job will never hear so.
        return "250 OK"

    async def start_job(self, story: str, path: Path, port: int, die_after: int = 0) -> None:
        print(story, flush=True)
        self.job = await asyncio.create_subprocess_exec(sys.executable, __file__, path, str(port), str(die_after))
        code = await self.job.wait()
        ending = "SIGKILL" if code == -signal.SIGKILL else f"exit code {code}"
        print(f"  {ending}; the server has {self.received.total()} mails for {len(self.received)} customers")


async def main(path: Path) -> None:
    from aiosmtpd.smtp import SMTP

    mail, loop = MailServer(), asyncio.get_running_loop()
    async with await loop.create_server(lambda: SMTP(mail, hostname="localhost"), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        await mail.start_job("The job is killed between two invoices.", path, port, die_after=60)
        await mail.start_job("It starts again, and is killed just as the server accepts a mail.", path, port)
        await mail.start_job("It starts again, and is killed once more.", path, port, die_after=220)
        await mail.start_job("It starts again, and runs to its end.", path, port)

    with Journal(path) as journal:
        for question in journal.pending():
            arrived = mail.received[question.args["to"]]
            journal.resolve(question.id, "done" if arrived else "retry", by="billing")
            print(f"A person looks up {question.run_id} in the server's log: it {'arrived' if arrived else 'is lost'}.")
        print(f"Open questions: {len(journal.pending())}. Most mails to one customer: {max(mail.received.values())}.")


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(job(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(main(Path(folder) / "runs.db"))
