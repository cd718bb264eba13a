"""Runs a submission in the worker, and collects its answers' replies."""

import linecache
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from types import ModuleType
from typing import Any

from mlckit.checks.job import reason
from mlckit.classroom.statements import Statement
from mlckit.grading.answers import Reply, Request, ask, failure, timed_out
from mlckit.runtime import worker

MAX_RESTARTS = 10  # after statements that crash or hang

ABSENT: Reply = {"absent": True}


def collect(
    statements: Sequence[Statement], requests: Sequence[Request], timeout: float
) -> list[Reply]:
    """One reply for each request. After a crash or a hang, start again without its cause."""
    replies: dict[int, Reply] = {}
    failed = {n: s.syntax_error for n, s in enumerate(statements) if s.syntax_error}
    restarts = 0
    while pending := [n for n in range(len(requests)) if n not in replies]:
        runnable = [n for n in range(len(statements)) if n not in failed]
        running = iter(runnable)
        at: int | None = next(running, None)
        try:
            with tempfile.TemporaryDirectory(
                prefix="mlckit-", ignore_cleanup_errors=True
            ) as scratch:
                code = [asdict(statements[n]) for n in runnable]
                asked = [requests[n] for n in pending]
                for message in worker.stream(
                    run, timeout, code=code, requests=asked, scratch=scratch
                ):
                    if at is not None:
                        failed |= {at: str(message)} if message else {}
                        at = next(running, None)
                    elif pending:
                        replies[pending.pop(0)] = message if isinstance(message, dict) else {}
            replies |= {n: {} for n in pending}
        except (worker.Crashed, worker.TimedOut, worker.JobFailed) as error:
            hung = isinstance(error, worker.TimedOut)
            if at is not None:
                failed[at] = f"It ran for over {timeout:g} s." if hung else f"It crashed ({error})."
                restarts += 1
                if restarts > MAX_RESTARTS:
                    gave_up = f"Over {MAX_RESTARTS} statements crash or hang, so grading stopped."
                    replies |= {
                        n: failure("timeout" if hung else "crash", gave_up) for n in pending
                    }
            elif pending and hung:  # its other cases would only hang too
                name = requests[pending[0]]["id"]
                replies |= {
                    n: timed_out(name, timeout) for n in pending if requests[n]["id"] == name
                }
            elif pending:
                name = requests[pending[0]]["id"]
                replies[pending[0]] = failure(
                    "crash", f"{name} ended the Python process ({error})."
                )
    broken = [(statements[n], why) for n, why in failed.items()]
    return [_with_cause(replies[n], request["id"], broken) for n, request in enumerate(requests)]


def _with_cause(reply: Reply, name: str, broken: list[tuple[Statement, str]]) -> Reply:
    """An answer is often absent, or meets an undefined name, because its definition failed."""
    undefined = re.search(
        r"NameError: name '(\w+)'|Undefined variable: (\w+)", str(reply.get("failure"))
    )
    if "absent" not in reply and not undefined:
        return reply
    wanted = (undefined[1] or undefined[2]) if undefined else name
    defines = rf"\b(def|class|import|as)\s+{wanted}\b|\b{wanted}\s*=(?!=)"
    for statement, why in reversed(broken):
        if re.search(defines, statement.code):
            return failure(
                "error", f"{wanted} was never defined, because {statement.place} failed.\n{why}"
            )
    return reply


class _NoShell:
    """Stands in for IPython, so that magics and shell commands do nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: None


def run(code: list[dict[str, str]], requests: list[Request], scratch: str) -> Iterator[Any]:
    """In the worker: yields each statement's error or None, then each request's reply."""
    os.chdir(scratch)
    os.environ |= {"MLCKIT_HOME": scratch, "MPLBACKEND": "agg"}
    module = sys.modules["submission"] = ModuleType("submission")
    vars(module).update(get_ipython=_NoShell, display=lambda *values, **options: None)
    for number, statement in enumerate(code):
        # TVMScript reads its own text back, and finds classes by name: give each statement a file.
        file, text = f"<{statement['place']} #{number}>", statement["code"]
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        try:
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            yield reason(error)
        else:
            yield None
    for request in requests:
        yield ask(vars(module)[request["id"]], request) if request["id"] in vars(module) else ABSENT
