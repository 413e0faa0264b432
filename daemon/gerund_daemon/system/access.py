"""Who may do what, judged by the credentials that the kernel gives for a socket's peer."""

import grp
import os
import pwd
import socket
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gerund.errors import Code, GerundError

_SO_PEERGROUPS = 59
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True, slots=True)
class Peer:
    pid: int
    uid: int
    gids: frozenset[int]

    @classmethod
    def of(cls, sock: socket.socket) -> Self:
        packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, gid = _CREDENTIALS.unpack(packed)
        gids = {gid}
        # Python reads at most 1,024 bytes: past 256 groups only the primary one counts.
        with suppress(OSError):
            gids.update(array("I", sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)))
        return cls(pid, uid, frozenset(gids))


@dataclass(frozen=True, slots=True)
class Group:
    everyone: bool
    uids: frozenset[int]
    gids: frozenset[int]

    @classmethod
    def of(cls, entries: Sequence[str]) -> Self:
        """From "*", "user" and "@group", by name or by number."""
        uids, gids = set(), set()
        for entry in entries:
            name = entry.removeprefix("@")
            try:
                if entry != name:
                    gids.add(int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid)
                elif entry != "*":
                    uids.add(int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid)
            except KeyError:
                raise ValueError(f"no user or group is called {entry!r}") from None
        return cls("*" in entries, frozenset(uids), frozenset(gids))

    def __contains__(self, peer: Peer) -> bool:
        return self.everyone or peer.uid in self.uids or not self.gids.isdisjoint(peer.gids)


@dataclass(frozen=True, slots=True)
class Access:
    infer: Group
    admin: Group

    def is_admin(self, peer: Peer) -> bool:
        return peer.uid in (0, os.geteuid()) or peer in self.admin

    def check(self, peer: Peer, op: str, *, admin: bool) -> None:
        if (admin or peer not in self.infer) and not self.is_admin(peer):
            raise GerundError(
                Code.PERMISSION_DENIED,
                f"user {peer.uid} may not use {op!r}: that takes an entry in the daemon's "
                f"access.{'admin' if admin else 'infer'} setting",
            )
