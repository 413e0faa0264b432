"""What is read from a model's folder, and how a folder on a hub is fetched."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import onnx
import pytest

from gerund.compiler import compile_model
from gerund.compiler.folders.layout import choose_onnx
from gerund.errors import GerundError
from gerund.format import read_gem, write_gem
from gerund.format.text import EmbeddingSettings
from gerund_client.compiling import compiled
from tests.cli.gectl import gectl
from tests.text.folders import MAX_TOKENS, sentence_files, tiny_encoder, tokenizer_json, write

COMMIT = "c" * 40


def text_of(folder, files):
    bare = {"model.onnx": tiny_encoder(), "tokenizer.json": tokenizer_json()}
    return compile_model(write(folder, bare | files)).text


def test_a_gem_keeps_the_folders_settings_and_is_version_2(tmp_path):
    model = compile_model(write(tmp_path / "folder", sentence_files()))
    assert model.text.embedding == EmbeddingSettings(("mean",), True, MAX_TOKENS, lowercase=True)
    assert json.loads(model.text.tokenizer) == tokenizer_json(framed=True)
    write_gem(model, tmp_path / "text.gem")
    write_gem(compile_model(tmp_path / "folder/onnx/model.onnx"), tmp_path / "bare.gem")
    assert read_gem(tmp_path / "text.gem").text == model.text
    assert read_gem(tmp_path / "bare.gem").text is None
    assert [(tmp_path / name).read_bytes()[8] for name in ("text.gem", "bare.gem")] == [2, 1]


def test_older_forms_of_transformers_files_with_a_byte_order_mark(tmp_path):
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    tokenizer = {"chat_template": templates, "eos_token": {"content": "</s>"}, "pad_token": None}
    files = {
        "tokenizer_config.json": "\ufeff" + json.dumps(tokenizer | {"model_max_length": 1e30}),
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "overruled"},
        "config.json": {"n_positions": 77, "eos_token_id": 9},
        "generation_config.json": {"eos_token_id": [5, 2]},
    }
    text = text_of(tmp_path, files)
    assert (text.chat_template, text.context, text.stop_tokens) == ("yes", 77, (2, 5))
    assert text.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert text.embedding == EmbeddingSettings(("mean",), True, 77)


def test_sentence_transformers_steps_decide_the_embedding(tmp_path):
    steps = {"Transformer": "", "Pooling": "pool", "Dense": "2_Dense"}
    files = {
        "modules.json": [{"type": f"a.b.{kind}", "path": path} for kind, path in steps.items()],
        "pool/config.json": {"pooling_mode": ["lasttoken", "cls"]},
        "config_sentence_transformers.json": {"prompts": {"q": "q: "}, "default_prompt_name": "q"},
    }
    wanted = EmbeddingSettings(("lasttoken", "cls"), False, prefix="q: ", unsupported=("Dense",))
    assert text_of(tmp_path, files).embedding == wanted


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": "{"}, "config.json' is not valid JSON"),
        ({"config.json": []}, "config.json' does not hold the usual JSON object"),
        ({"config.json": {"eos_token_id": "2"}}, 'eos_token_id cannot be "2"'),
        ({"1_Pooling/config.json": {"pooling_mode": "sum"}}, 'pooling_mode cannot be "sum"'),
        ({"modules.json": [{"type": "Pooling", "path": "gone"}]}, "needs '.*gone/config.json'"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, files, message):
    with pytest.raises(GerundError, match=message):
        text_of(tmp_path, files)


@pytest.mark.parametrize("name", ["onnx/model.onnx", "onnx/weights", "tokenizer.json"])
def test_a_clone_without_git_lfs_is_told_so(tmp_path, name):
    write(tmp_path, sentence_files())
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 1000}
    onnx.save(tiny_encoder(), tmp_path / "onnx/model.onnx", **external)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9000\n"
    with pytest.raises(GerundError, match=f"{name}' is only a Git LFS pointer"):
        compile_model(write(tmp_path, {name: pointer}))


def test_the_usual_onnx_file_is_taken_unless_another_is_named():
    files = ["onnx/model.onnx", "onnx/model_q4.onnx", "cpu/a.onnx", "gpu/a.onnx", "._model.onnx"]
    assert choose_onnx(files, None, "f") == "onnx/model.onnx"
    for wanted in ("onnx/model_q4.onnx", "./onnx/model_q4.onnx", "model_q4.onnx", "model_q4"):
        assert choose_onnx(files, wanted, "f") == "onnx/model_q4.onnx"
    assert choose_onnx(files[3:], None, "f") == "gpu/a.onnx"
    for listed, wanted in (files, "a"), (files, "q4"), (files[1:], None):
        with pytest.raises(GerundError, match=r"with --onnx: .*cpu/a\.onnx, gpu/a\.onnx$"):
            choose_onnx(listed, wanted, "f")


def test_a_folder_without_onnx_gets_the_command_that_exports_it(tmp_path):
    folder = write(tmp_path / "my model", {"generation_config.json": {}})
    command = f"optimum-cli export onnx --model '{folder}' --task text-generation-with-past"
    assert f"{command} 'my model-onnx'" in gectl("compile", folder, status=1).err


def test_the_commands_for_sentence_transformers_keep_its_settings(tmp_path):
    files = sentence_files()
    model = files.pop("onnx/model.onnx")
    advice = gectl("compile", write(tmp_path / "my model", files), status=1).err
    # Of these files, optimum's command writes only the model and the tokenizer's.
    exported = {name: files[name] for name in ("tokenizer.json", "tokenizer_config.json")}
    folder = write(tmp_path / "my model-onnx", exported | {"model.onnx": model})
    subprocess.run(shlex.split(advice.splitlines()[-1]), cwd=tmp_path, check=True)
    wanted = EmbeddingSettings(("mean",), True, MAX_TOKENS, lowercase=True)
    assert compile_model(folder).text.embedding == wanted

    with pytest.raises(GerundError) as refusal:
        choose_onnx(files, None, "hf:owner/name")
    assert refusal.value.message.endswith(
        "hf download owner/name modules.json sentence_bert_config.json 1_Pooling/config.json "
        "--local-dir name-onnx"
    )


def test_the_compile_cache_sees_files_that_change_or_appear(tmp_path, monkeypatch):
    monkeypatch.setenv("GERUND_CACHE_DIR", str(tmp_path / "cache"))
    folder = write(tmp_path / "folder", sentence_files())

    def template_after(files):
        (gem := tmp_path / "new.gem").unlink(missing_ok=True)
        gem.write_bytes(b"".join(compiled(write(folder, files), 1, [])))
        return read_gem(gem).text.chat_template

    assert template_after({}) == ""
    assert len(compiled(folder, 1, [])) == 1, "a cached result comes in one piece"
    assert template_after({"chat_template.jinja": "appeared"}) == "appeared"
    assert template_after({"chat_template.jinja": "changed"}) == "changed"
    assert template_after({"onnx/chat_template.jinja": "nearer"}) == "nearer"


def test_a_hubs_name_without_its_prefix_gets_a_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in ("owner/Name-1.5", "https://huggingface.co/owner/Name-1.5/"):
        assert "write hf:owner/Name-1.5" in gectl("compile", source, status=1).err
    assert "hf:" not in gectl("compile", "models/absent.onnx", status=1).err
    write(tmp_path / "owner/Name-1.5", sentence_files())
    gectl("compile", "owner/Name-1.5")
    assert "hf:" not in gectl("compile", "owner/Nmae", status=1).err


def hub_of(folder, fetched):
    """Serves the folder as owner/Name-1.5, as far as the library's downloads ask."""
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "/tree/" in self.path:
                body = json.dumps(
                    [{"type": "file", "path": n, "size": 1, "oid": ""} for n in files]
                )
                body = body.encode()
            elif "/resolve/" in self.path:
                body = files[self.path.split("/", 5)[5]].read_bytes()
            else:
                body = b"{}"
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.send_header("etag", hashlib.sha256(body).hexdigest())
            self.send_header("x-repo-commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            if "/resolve/" in self.path:
                fetched.add(self.path.split("/", 5)[5])
            self.wfile.write(self.do_HEAD())

    return HTTPServer(("127.0.0.1", 0), Hub)


def test_only_what_is_read_is_fetched_and_then_it_serves_offline(tmp_path):
    files, fetched = sentence_files(), set()
    folder = write(tmp_path / "hub", files | {"onnx/other.onnx": "", "model.safetensors": ""})
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 1000}
    onnx.save(tiny_encoder(), folder / "onnx/model.onnx", **external)

    def compile_from(port, source="hf:owner/Name-1.5", **more):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "home")}
        others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        command = [sys.executable, "-m", "gerund_client.cli", "compile", source]
        subprocess.run(command, env=others | settings | more, cwd=tmp_path, check=True)
        return (tmp_path / "Name-1.5.gem").read_bytes()

    with hub_of(folder, fetched) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = compile_from(hub.server_port)
        hub.shutdown()
        assert fetched == {*files, "onnx/weights"}
        assert read_gem(tmp_path / "Name-1.5.gem").text == compile_model(folder).text
        assert compile_from(hub.server_port, "hf://owner/Name-1.5", HF_HUB_OFFLINE="1") == online
