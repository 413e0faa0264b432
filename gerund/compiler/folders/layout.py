"""Which of a folder's files is the model, and where its settings lie.

Files are named by their paths inside the folder, so that a listing from a hub serves as well.
"""

import shlex
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath

from gerund.errors import Code, GerundError
from gerund.format.gem import file_error

# As in `cpu_and_mobile/cpu-int4/model.onnx`.
_DEEPEST = 3
# What exporters call the unquantised model, the likeliest first.
_USUAL = ("model.onnx", "onnx/model.onnx")
_MERGED = ("decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx")
_SENTENCE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
SETTINGS_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "genai_config.json",
    *_SENTENCE_FILES,
)


def list_files(folder: Path, before_reading: Callable[[Path], None]) -> list[str]:
    def walk(place: Path, depth: int) -> Iterator[Path]:
        before_reading(place)
        for path in place.iterdir():
            if not path.is_dir():
                yield path
            elif depth < _DEEPEST and not path.name.startswith("."):
                yield from walk(path, depth + 1)

    try:
        return sorted(path.relative_to(folder).as_posix() for path in walk(folder, 1))
    except OSError as error:
        raise file_error("read", error.filename, error) from error


def choose_onnx(
    files: Collection[str], wanted: str | None, source: str, how: str = "with --onnx"
) -> str:
    """The ONNX file that `wanted` names, by its path, name or stem, or else the usual one.

    `how` tells the user the way to choose another.
    """
    models = [
        file
        for file in files
        # macOS leaves a `._model.onnx` beside each file that it archives.
        if file.endswith(".onnx") and not PurePosixPath(file).name.startswith(".")
    ]
    if not models:
        raise _needs_exporting(files, source)
    if wanted is not None:
        wanted = PurePosixPath(wanted).as_posix()
        named = [file for file in models if file == wanted] or [
            file for file in models if f"/{file}".endswith((f"/{wanted}", f"/{wanted}.onnx"))
        ]
        if len(named) == 1:
            return named[0]
        problem = f"{'several ONNX files' if named else 'no ONNX file'} called {wanted!r}"
    elif len(models) == 1:
        return models[0]
    else:
        # A decoder that needs an encoder is half a model, which is only loaded when asked for.
        whole = not any("encoder_model" in file for file in models)
        if usual := [file for file in (*_USUAL, *_MERGED * whole) if file in models]:
            return usual[0]
        problem = "several ONNX files"
    raise GerundError(
        Code.INVALID_ARGUMENT,
        f"{source!r} has {problem}; choose one of these {how}: {', '.join(models)}",
    )


def nearest(files: Collection[str], onnx: str, name: str) -> str | None:
    """The file of that name beside the ONNX file, or else in the nearest folder above it."""
    candidates = ((folder / name).as_posix() for folder in PurePosixPath(onnx).parents)
    return next((file for file in candidates if file in files), None)


def pooling_files(files: Collection[str]) -> list[str]:
    return [file for file in files if file.endswith("Pooling/config.json")]


def _needs_exporting(files: Collection[str], source: str) -> GerundError:
    model = shlex.quote(source.removeprefix("hf:"))
    out = shlex.quote(f"{PurePosixPath(source).name or 'model'}-onnx")
    library = " --library-name sentence_transformers" * ("modules.json" in files)
    generates = "generation_config.json" in files and not library
    # optimum finds the task of a model on the hub, but has to be told that of a folder.
    task = " --task text-generation-with-past" if generates else " --task feature-extraction"
    task *= not source.startswith("hf:")
    message = (
        f"{source!r} has no ONNX file. Export one, in a virtual environment of its own, "
        f"and load the folder {out}:\n"
        f"  pip install 'optimum-onnx[onnxruntime]'{' sentence-transformers' * bool(library)}\n"
        f"  optimum-cli export onnx --model {model}{task}{library} {out}"
    )
    if library:
        message += f"\n  {_copying_command(files, source, out)}"
    if generates:
        message += (
            "\nOr, for a chat model with four-bit weights:\n"
            "  pip install onnxruntime-genai onnx-ir torch transformers\n"
            f"  python -m onnxruntime_genai.models.builder "
            f"{'-m' if source.startswith('hf:') else '-i'} {model} -o {out} -p int4 -e cpu "
            "--extra_options hf_token=false"
        )
    return GerundError(Code.NOT_FOUND, message)


def _copying_command(files: Collection[str], source: str, out: str) -> str:
    """optimum leaves sentence-transformers' settings behind, with the length limit among them."""
    needed = [file for file in _SENTENCE_FILES if file in files] + pooling_files(files)
    if source.startswith("hf:"):
        words = [source.removeprefix("hf:"), *needed]
        return f"hf download {shlex.join(words)} --local-dir {out}"
    paths = [f"{source}/{file.partition('/')[0]}" for file in needed]
    return f"cp -rL {shlex.join(paths)} {out}"
