"""Settings: flags first, then the TOML file, then defaults; see docs/configuration.md."""

import difflib
import math
import os
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gerund.errors import Code, GerundError
from gerund.wire.address import user_socket
from gerund.wire.codec import Fields
from gerund.wire.messages import optional, optional_list
from gerund_daemon.system.access import Access, Group

_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@dataclass(frozen=True, slots=True)
class Flags:
    socket: Path | None = None
    state_dir: Path | None = None
    config: Path | None = None
    http: str | None = None
    grpc: str | None = None
    # For `gectl serve`: the command that loads the models, and where to listen if another
    # daemon has the usual socket.
    loader: Sequence[str] = ()
    spare_socket: Path | None = None


@dataclass(frozen=True, slots=True)
class Limits:
    max_header_bytes: int = 1 << 20
    max_frame_bytes: int = 1 << 30
    max_tensor_bytes: int = 1 << 30
    max_json_bytes: int = 32 << 20
    max_nesting: int = 16
    max_queue_depth: int = 256
    max_connections: int = 1024
    max_calls_per_connection: int = 1024
    max_subscribers: int = 64
    max_models: int = 64
    max_model_bytes: int = 64 << 30
    max_arena_bytes: int = _MEMORY
    max_kept_bytes: int = 4 << 30
    max_cache_bytes: int = 4 << 30
    max_sequences: int = 64
    max_threads: int = 256
    max_held_bytes: int = 4 << 30
    dump_queue_bytes: int = 256 << 20
    overflow_store_bytes: int = 1 << 30
    recent_files_bytes: int = 2 << 30
    # Seconds.
    lossless_timeout: float = 30.0
    io_timeout: float = 30.0
    run_limit: float = 600.0
    load_timeout: float = 600.0
    drain_timeout: float = 30.0
    stopped_timeout: float = 20.0


@dataclass(frozen=True, slots=True)
class Http:
    address: str | None = None
    token: str | None = field(default=None, repr=False)
    infer_token: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Grpc:
    """Its tokens are HTTP's."""

    address: str | None = None


@dataclass(frozen=True, slots=True)
class Log:
    level: str = "info"
    format: str = "text"


@dataclass(frozen=True, slots=True)
class Settings:
    socket: Path
    socket_mode: int
    state_dir: Path
    spare_worker: bool
    limits: Limits
    access: Access
    http: Http
    grpc: Grpc
    log: Log


def over_limit(what: str, amount: int, limits: Limits, key: str) -> GerundError:
    return GerundError(Code.RESOURCE_EXHAUSTED, f"{what} {amount}; {key} is {getattr(limits, key)}")


def read_settings(flags: Flags) -> Settings:
    path = flags.config or _default_config()
    try:
        return _settings(flags, tomllib.loads(path.read_text("utf-8-sig")) if path else {})
    except (OSError, ValueError, GerundError) as error:
        message = f"bad settings in {path}: {error}" if path else str(error)
        raise GerundError(Code.INVALID_ARGUMENT, message) from None


def _settings(flags: Flags, file: Fields) -> Settings:
    _check_keys(file, [setting.name for setting in fields(Settings)], "")
    socket = optional(file, "socket", str) or os.environ.get("GERUND_SOCKET") or user_socket()
    state_dir = optional(file, "state_dir", str) or _folder("STATE", ".local/state", "STATE")
    if not (state_dir := flags.state_dir or state_dir):
        raise ValueError("this user has no home folder, so name a state folder with --state-dir")
    mode = optional(file, "socket_mode", int)
    if mode is not None and mode & ~0o666:
        raise ValueError("socket_mode must be octal permissions, such as 0o660")
    return Settings(
        socket=(flags.socket or Path(socket)),
        socket_mode=mode or 0o600,
        state_dir=Path(state_dir).absolute(),
        spare_worker=optional(file, "spare_worker", bool) is not False,
        limits=_limits(_table(file, "limits", [limit.name for limit in fields(Limits)])),
        access=_access(_table(file, "access", ["infer", "admin"])),
        http=_http(flags, _table(file, "http", ["address", "token_file", "infer_token_file"])),
        grpc=Grpc(flags.grpc or optional(_table(file, "grpc", ["address"]), "address", str)),
        log=_log(_table(file, "log", ["level", "format"])),
    )


def _limits(table: Fields) -> Limits:
    values: dict[str, Any] = {}
    for key in table:
        values[key] = optional(table, key, type(getattr(Limits(), key)))
        if not 0 < values[key] < math.inf:
            raise ValueError(f"limits.{key} must be above 0, not {values[key]}")
    return Limits(**values)


def _access(table: Fields) -> Access:
    infer = optional_list(table, "infer", str)
    return Access(
        infer=Group.of(["*"] if infer is None else infer),
        admin=Group.of(optional_list(table, "admin", str) or []),
    )


def _http(flags: Flags, table: Fields) -> Http:
    address = flags.http or optional(table, "address", str)
    return Http(address, _token(table, "token_file"), _token(table, "infer_token_file"))


def _token(table: Fields, key: str) -> str | None:
    path = optional(table, key, str)
    if path is None:
        return None
    try:
        lines = Path(os.path.expandvars(path)).read_text("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"the token file {path} is not UTF-8 text") from None
    if len(lines) != 1:
        raise ValueError(f"the token file {path} {'has several lines' if lines else 'is empty'}")
    return lines[0]


def _log(table: Fields) -> Log:
    choices = {"level": ("debug", "info", "warning", "error"), "format": ("text", "json")}
    for key, value in table.items():
        if value not in choices[key]:
            raise ValueError(f"log.{key} must be one of {', '.join(choices[key])}, not {value!r}")
    return Log(**table)


def _table(file: Fields, name: str, known: Collection[str]) -> Fields:
    table = optional(file, name, dict) or {}
    _check_keys(table, known, f"{name}.")
    return table


def _check_keys(table: Fields, known: Collection[str], prefix: str) -> None:
    for key in table:
        if key not in known:
            near = difflib.get_close_matches(key, known, 1)
            hint = f"; did you mean {prefix + near[0]!r}?" if near else ""
            raise ValueError(f"unknown key {prefix + key!r}{hint}")


def _default_config() -> Path | None:
    folder = _folder("CONFIGURATION", ".config", "CONFIG")
    path = folder and folder / "gerund.toml"
    return path if path and os.path.exists(path) else None  # noqa: PTH110 (False if unreadable too)


def _folder(systemd_kind: str, under_home: str, xdg_kind: str) -> Path | None:
    """None for a user with no home, as in many containers."""
    if given := os.environ.get(f"{systemd_kind}_DIRECTORY"):
        return Path(given.split(":")[0])
    try:
        return Path(os.environ.get(f"XDG_{xdg_kind}_HOME") or Path.home() / under_home, "gerund")
    except RuntimeError:
        return None
