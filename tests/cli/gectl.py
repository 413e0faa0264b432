"""Running `gectl` in this process, which spares each test an interpreter's start."""

import contextlib
import io
import json
from dataclasses import dataclass

from gerund_client.cli.main import run


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return strict_json(self.out)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def gectl(*arguments, status=0):
    """Run one command line and check its exit status."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        outcome = Outcome(run([str(word) for word in arguments]), out.getvalue(), err.getvalue())
    assert outcome.status == status, outcome
    assert "internal error" not in outcome.out + outcome.err, outcome
    return outcome
