"""Reads the tokenizer, the chat template and the rest from the files around a model."""

import json
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from gerund.compiler.folders.layout import nearest
from gerund.compiler.lfs import refuse_lfs_pointer
from gerund.errors import Code, GerundError
from gerund.format.gem import file_error
from gerund.format.text import POOLING_MODES, EmbeddingSettings, TextSettings

_LARGEST_FILE = 128 * 2**20
# transformers writes 1e30 for a tokenizer with no limit.
_NO_LIMIT = 2**31
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# The switches of older releases of sentence-transformers, after `pooling_mode_`.
_POOLING_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class _Settings:
    """A JSON object, whose errors name its file. A key that is absent or null gives None."""

    def __init__(self, path: str, content: object) -> None:
        if not isinstance(content, dict):
            raise GerundError(Code.INVALID_MODEL, f"{path!r} does not hold the usual JSON object")
        self.path = path
        self.content: dict[str, Any] = content

    def get(self, key: str, *kinds: type) -> Any:
        value = self.content.get(key)
        if value is not None and type(value) not in kinds:
            raise self.wrong(key)
        return value

    def section(self, key: str) -> "_Settings":
        return _Settings(self.path, self.get(key, dict) or {})

    def limit(self, key: str) -> int | None:
        value = self.get(key, int, float)
        return int(value) if value and 0 < value < _NO_LIMIT else None

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, int, list)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int and token < _NO_LIMIT for token in ids):
            raise self.wrong(key)
        # Some write -1 for none.
        return [token for token in ids if token >= 0]

    def wrong(self, key: str) -> GerundError:
        value = json.dumps(self.content[key])[:80]
        return GerundError(Code.INVALID_MODEL, f"{self.path!r}: {key} cannot be {value}")


class ModelFolder:
    def __init__(
        self, root: Path, files: Collection[str], onnx: str, before_reading: Callable[[Path], None]
    ) -> None:
        self._root, self._files, self._onnx = root, files, onnx
        self._before_reading = before_reading

    def text_settings(self) -> TextSettings | None:
        """None for a folder without `tokenizer.json`, whose model takes tensors only."""
        if (tokenizer_file := self._find("tokenizer.json")) is None:
            return None
        tokenizer = self._settings("tokenizer_config.json")
        config = self._settings("config.json")
        genai = self._settings("genai_config.json").section("model")
        stop_tokens = genai.token_ids("eos_token_id")
        stop_tokens += self._settings("generation_config.json").token_ids("eos_token_id")
        positions = [
            section.limit(key)
            for section in (config, config.section("text_config"))
            for key in _CONTEXT_KEYS
        ]
        limits = [genai.limit("context_length"), *positions]
        context, length = next(filter(None, limits), None), tokenizer.limit("model_max_length")
        return TextSettings(
            self._read(tokenizer_file).encode(),
            self._chat_template(tokenizer),
            _special_tokens(self._settings("special_tokens_map.json")) | _special_tokens(tokenizer),
            tuple(sorted(set(stop_tokens or config.token_ids("eos_token_id")))),
            context or length,
            self._embedding(min(filter(None, (context, length)), default=None)),
        )

    def _chat_template(self, tokenizer: _Settings) -> str:
        if file := self._find("chat_template.jinja"):
            return self._read(file)
        for settings in (tokenizer, self._settings("chat_template.json")):
            template = settings.get("chat_template", str, list)
            if isinstance(template, list):
                entries = [_Settings(settings.path, entry) for entry in template]
                named = {entry.get("name", str): entry.get("template", str) for entry in entries}
                template = named.get("default")
            if template:
                return str(template)
        return ""

    def _embedding(self, max_tokens: int | None) -> EmbeddingSettings:
        transformer = self._settings("sentence_bert_config.json")
        general = self._settings("config_sentence_transformers.json")
        prefix = general.section("prompts").get(general.get("default_prompt_name", str), str) or ""
        modules = self._modules()
        pooling = self._settings(f"{modules.get('Pooling', '1_Pooling')}/config.json")
        if "Pooling" in modules and not pooling.content:
            raise GerundError(Code.INVALID_MODEL, f"modules.json needs {pooling.path!r}")
        unsupported = [
            kind for kind in modules if kind not in ("Transformer", "Pooling", "Normalize")
        ]
        if prefix and pooling.get("include_prompt", bool) is False:
            unsupported.append("Pooling without the prompt")
        return EmbeddingSettings(
            _pooling_modes(pooling),
            # Clients of OpenAI's API count on unit length, so that is the default.
            "Normalize" in modules or not modules,
            transformer.limit("max_seq_length") or max_tokens,
            bool(transformer.get("do_lower_case", bool)),
            prefix,
            tuple(unsupported),
        )

    def _modules(self) -> dict[str, str]:
        """The steps of a sentence-transformers model by kind, each with its folder."""
        if (file := self._find("modules.json")) is None:
            return {}
        listed = self._parse(file)
        path = str(self._root / file)
        modules = [_Settings(path, m) for m in (listed if isinstance(listed, list) else [None])]
        return {
            (module.get("type", str) or "").rpartition(".")[2]: module.get("path", str) or "."
            for module in modules
        }

    def _find(self, name: str) -> str | None:
        return nearest(self._files, self._onnx, name)

    def _settings(self, name: str) -> _Settings:
        file = self._find(name)
        path = self._root / (file or PurePosixPath(name))
        return _Settings(str(path), self._parse(file) if file else {})

    def _parse(self, file: str) -> object:
        try:
            content = json.loads(self._read(file))
            # A `.gem` holds UTF-8, in which half of a surrogate pair cannot be written.
            json.dumps(content, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            message = f"{str(self._root / file)!r} is not valid JSON: {error}"
            raise GerundError(Code.INVALID_MODEL, message) from None
        return content

    def _read(self, file: str) -> str:
        path = self._root / file
        self._before_reading(path)
        refuse_lfs_pointer(path)
        try:
            if (size := path.stat().st_size) > _LARGEST_FILE:
                message = f"{str(path)!r} has {size:,} bytes, and the limit is {_LARGEST_FILE:,}"
                raise GerundError(Code.RESOURCE_EXHAUSTED, message)
            return path.read_text("utf-8-sig")
        except OSError as error:
            raise file_error("read", path, error) from error
        except UnicodeError as error:
            raise GerundError(Code.INVALID_MODEL, f"{str(path)!r} is not UTF-8: {error}") from None


def _special_tokens(settings: _Settings) -> dict[str, str]:
    """Each is saved as its text, or as an object with that as `content`."""
    named = {key: value for key, value in settings.content.items() if key.endswith("_token")}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _pooling_modes(pooling: _Settings) -> tuple[str, ...]:
    named = pooling.get("pooling_mode", str, list)
    modes = [named] if isinstance(named, str) else named
    if not all(mode in POOLING_MODES for mode in modes or ()):
        raise pooling.wrong("pooling_mode")
    switched = [
        m for key, m in _POOLING_SWITCHES.items() if pooling.get(f"pooling_mode_{key}", bool)
    ]
    return tuple(modes or switched or ["mean"])
