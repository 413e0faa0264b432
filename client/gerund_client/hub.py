"""Fetches what Gerund reads of a model on the Hugging Face Hub, into that library's own cache."""

import io
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from gerund.compiler.folders.layout import SETTINGS_FILES, choose_onnx, nearest, pooling_files
from gerund.compiler.onnx_file import external_locations, read_onnx
from gerund.errors import Code, GerundError


def fetch(source: str, onnx: str | None, progress: Callable[[int, int], None]) -> tuple[Path, str]:
    """The folder of `hf:OWNER/NAME[@REVISION]`, and its ONNX file.

    `progress` gets the bytes done and in all, of one file after another.
    """
    # The library's own way to write it is `hf://OWNER/NAME`.
    repository, _, revision = source.removeprefix("hf:").strip("/").partition("@")
    try:
        return _Repository(repository, revision or None, progress).fetch(onnx)
    except errors.GatedRepoError:
        code = Code.PERMISSION_DENIED
        problem = "it is gated: accept its terms on its page, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        code, problem = Code.NOT_FOUND, "there is no such model, or it needs `hf auth login`"
    except errors.RevisionNotFoundError:
        code, problem = Code.NOT_FOUND, f"it has no revision {revision!r}"
    except errors.HFValidationError as error:
        code, problem = Code.INVALID_ARGUMENT, f"expected hf:OWNER/NAME. {error}"
    except GerundError:
        raise
    # The library lets the errors of its HTTP client through, and has changed that client twice.
    except Exception as error:
        code, problem = Code.UNAVAILABLE, " ".join(str(error).split())
    raise GerundError(code, f"cannot fetch {source!r}: {problem}")


class _Repository:
    def __init__(
        self, name: str, revision: str | None, progress: Callable[[int, int], None]
    ) -> None:
        self._name, self._revision = name, revision
        self._bar = _reporting_bar(progress)
        self._offline = False

    def fetch(self, wanted: str | None) -> tuple[Path, str]:
        files = self._list()
        onnx = choose_onnx(files, wanted, f"hf:{self._name}")
        model = self._download(onnx)
        folder = model.parents[onnx.count("/")]
        # The folder is named after the commit, to which the other files must belong.
        self._revision = folder.name
        beside = PurePosixPath(onnx).parent
        needed = {(beside / name).as_posix() for name in external_locations(read_onnx(model))}
        needed |= {file for name in SETTINGS_FILES if (file := nearest(files, onnx, name))}
        needed |= set(pooling_files(files))
        for file in sorted(needed.intersection(files)):
            self._download(file)
        return folder, onnx

    def _list(self) -> list[str]:
        """The hub's listing, or if it cannot be reached, that of what was fetched before."""
        try:
            return huggingface_hub.list_repo_files(self._name, revision=self._revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:
            if not (cached := self._cached_files()):
                raise
            self._offline = True
            return cached

    def _cached_files(self) -> list[str]:
        try:
            repositories = huggingface_hub.scan_cache_dir().repos
        except errors.CacheNotFound:
            return []
        return [
            file.file_path.relative_to(commit.snapshot_path).as_posix()
            for repository in repositories
            if (repository.repo_type, repository.repo_id) == ("model", self._name)
            for commit in repository.revisions
            if (self._revision or "main") in (*commit.refs, commit.commit_hash)
            for file in commit.files
        ]

    def _download(self, file: str) -> Path:
        path = huggingface_hub.hf_hub_download(
            self._name,
            file,
            revision=self._revision,
            local_files_only=self._offline,
            tqdm_class=self._bar,
        )
        return Path(path)


def _reporting_bar(progress: Callable[[int, int], None]) -> Any:
    """The library reports through a class of progress bar. This one draws nothing."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            progress(int(self.n), int(self.total or 0))

    return Bar
