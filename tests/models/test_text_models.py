"""Real folders and templates, against the libraries that their makers use."""

from dataclasses import replace

import numpy as np
import openai
import pytest

from benchmarks.embedding import mixed_sentences
from benchmarks.models import model_path
from benchmarks.models.llama_source import llama_source
from gerund.compiler.folders.settings import ModelFolder
from gerund_daemon.worker.text.language import ModelLanguage
from tests.http.http_daemon import HttpDaemon

pytestmark = pytest.mark.models

# As llama.cpp's source has them. None is the folder's own.
TEMPLATES = (
    None,
    "meta-llama-Llama-3.2-3B-Instruct",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "microsoft-Phi-3.5-mini-instruct",
    "google-gemma-2-2b-it",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "HuggingFaceTB-SmolLM3-3B",
    "ibm-granite-granite-3.3-2B-Instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "openai-gpt-oss-120b",
)
TURNS = [
    {"role": "user", "content": "  Qu'est-ce qu'un 🦊 ?\n"},
    {"role": "assistant", "content": '<think>{{ 1 + 1 }}</think>A "fox" & <b>no</b> dog.'},
    {"role": "user", "content": "狐は?"},
]


def smollm2_language(template=None):
    folder = model_path("smollm2-int4")
    files = [path.name for path in folder.iterdir()]
    text = ModelFolder(folder, files, "model.onnx", lambda _: None).text_settings()
    return ModelLanguage(replace(text, chat_template=template or text.chat_template))


@pytest.fixture(scope="module")
def peer_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_path("smollm2-int4"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_prompts_are_those_of_transformers(peer_tokenizer, name):
    templates = llama_source() / "models" / "templates"
    template = name and (templates / f"{name}.jinja").read_text()
    language = smollm2_language(template)
    # Gemma 2's template refuses a system message.
    system = [{"role": "system", "content": "Be brief."}] * ("gemma" not in (name or ""))
    for messages in (TURNS[:1], TURNS, system + TURNS):
        wanted = peer_tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=False
        )
        assert language.encode_chat(messages) == wanted


def test_a_byte_level_vocabularys_tokens_add_up_to_the_text():
    text = "Ünïcödé 🦊 狐 \x00\x7f\xad\xa0 <|im_end|>"
    language = smollm2_language()
    assert b"".join(map(language.token_bytes, language.encode_prompt(text))) == text.encode()


def test_minilms_embeddings_are_those_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    odd = ["Ünïcödé 🦊 狐", " [SEP] inside ", "?", "far" + " " * 20_000 + "apart", "long " * 400]
    texts = [*mixed_sentences(24), *odd]
    wanted = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)
    with HttpDaemon() as daemon, daemon.client() as client:
        client.load(model_path("minilm-sentence"))
        client.load("hf:Xenova/all-MiniLM-L6-v2")
        with openai.OpenAI(base_url=f"http://127.0.0.1:{daemon.port}/v1", api_key="any") as api:
            folder = api.embeddings.create(model="minilm-sentence", input=texts).data
            # That repository does not have the publisher's limit of 256 tokens.
            hub = api.embeddings.create(model="Xenova/all-MiniLM-L6-v2", input=texts[:-1]).data
    assert [entry.index for entry in folder if entry.truncated] == [len(texts) - 1]
    for found in (folder, hub):
        distance = np.abs([entry.embedding for entry in found] - wanted[: len(found)]).max()
        print(f"within {distance:.1e}")
        assert distance < 1e-5
