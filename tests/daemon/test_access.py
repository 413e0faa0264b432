import os
from contextlib import contextmanager

import pytest

from gerund_daemon.system.access import Access, Group, Peer
from tests.daemon.support import Raw, fails, x_of

USER, OPERATOR, STRANGER, OPERATORS = 61001, 61002, 61003, 62000
CONFIG = f"""
socket_mode = 0o666
access = {{infer = ["{USER}"], admin = ["@{OPERATORS}"]}}
"""
MODELS = {"double": {}}

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")


@contextmanager
def connected_as(daemon, uid, groups=()):
    daemon.folder.chmod(0o711)
    own_groups = os.getgroups()
    os.setgroups(groups)
    os.seteuid(uid)
    try:
        # The kernel notes the credentials at connect time.
        raw = Raw(daemon)
    finally:
        os.seteuid(0)
        os.setgroups(own_groups)
    with raw:
        yield raw


@as_root
@pytest.mark.parametrize(
    "op",
    [
        *("load", "load_stored", "load_verified", "unload"),
        *("subscribe", "overflows", "overflow_report", "record", "outline", "spell"),
        *("watch", "watches", "remove_watch"),
    ],
)
def test_who_may_infer_may_not_manage_or_look_inside(daemon, op):
    with connected_as(daemon, USER) as raw:
        raw.infer(1, "double", x_of(2))
        assert raw.floats(1) == [4]
        with fails("permission_denied", f"user {USER}.*access.admin"):
            raw.call(op, model="double")


@as_root
def test_strangers_may_do_nothing_and_a_supplementary_group_counts(daemon):
    with connected_as(daemon, STRANGER) as raw:
        raw.infer(1, "double", x_of(2))
        assert raw.error(1)[0] == "permission_denied"
        with fails("permission_denied", "access.infer"):
            raw.call("list")
    with connected_as(daemon, OPERATOR, [OPERATORS]) as raw, fails("not_found"):
        raw.call("unload", model="absent")


def test_root_and_the_daemons_own_user_are_always_admins():
    access = Access(infer=Group.of(["*"]), admin=Group.of([]))
    admins = [access.is_admin(Peer(1, uid, frozenset())) for uid in (0, os.geteuid(), STRANGER)]
    assert admins == [True, True, False]
