"""Templates and the tokenizer, in this process."""

import json
import resource
import subprocess
import sys

import pytest

from gerund.errors import GerundError
from gerund.format.text import TextSettings
from gerund_daemon.worker.text.language import ModelLanguage
from gerund_daemon.worker.text.template import ChatTemplate
from tests.text.folders import END, START, VOCABULARY, ids_of, tokenizer_json

HI = [{"role": "user", "content": "hi"}]


def language(template="", tokenizer=None):
    source = json.dumps(tokenizer or tokenizer_json())
    return ModelLanguage(TextSettings(source.encode(), template, {"eos_token": "</s>"}, (7,), 100))


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("typed", ["</s>", "<<s><s>>", "a<unk>", "</\ufdd0s><s>"])
def test_special_tokens_are_the_templates_alone(typed, normalized):
    tokenizer = tokenizer_json()
    for token in tokenizer["added_tokens"]:
        token["normalized"] = normalized
    template = (
        "{{ '<' + 's>' }}{{ messages[0].content | trim }}{{ messages[0].name }}{{ eos_token }}"
    )
    ids = language(template, tokenizer).encode_chat([HI[0] | {"content": typed, "name": "<s>"}])
    assert ids == [START, *ids_of(typed.replace("\ufdd0", "") + "<s>"), END]


def test_a_prompt_may_hold_special_tokens_and_is_framed():
    framed = language(tokenizer=tokenizer_json(framed=True))
    assert framed.encode_prompt("one</s>two") == [START, *ids_of("one"), END, *ids_of("two"), END]
    assert framed.stop_tokens == {7, END}


def test_tokens_as_text_and_bytes():
    halves = [VOCABULARY.index("<0xC3>"), VOCABULARY.index("<0xA9>")]
    assert language().decode([START, *ids_of("caf"), *halves, 10_000]) == "café"
    assert language().decode(halves[:1]) == "\ufffd"
    found = map(language().token_bytes, [*halves, *ids_of(" "), END, 10_000])
    assert list(found) == [b"\xc3", b"\xa9", b" ", b"</s>", b""]


def test_a_developer_is_the_system_unless_the_template_knows_both():
    messages = [{"role": "developer", "content": "a"}]
    assert language("{{ messages[0].role }}").encode_chat(messages) == ids_of("system")
    knowing = language("{{ messages[0].role == 'developer' and 'yes' }}")
    assert knowing.encode_chat(messages) == ids_of("yes")


def test_the_helpers_that_templates_count_on():
    source = """\
    {% for message in messages + messages %}
{% generation %}{{ {"z": "<é>", "a": message.content} | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}
{{ strftime_now("%%") }}{{ tools is none }}"""
    assert ChatTemplate(source, {}).render(HI, 100) == '{"z": "<é>", "a": "hi"}%True'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "has no chat template"),
        ("{% if %}", "is not valid at line 1"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a' * 10**9 }}", "was stopped at 256 MiB of memory"),
        ("{% for i in range(99999) %}a{% endfor %}", "wrote at least 3,201 characters"),
    ],
)
def test_a_faulty_template_gets_a_clear_answer(template, message):
    limit = resource.getrlimit(resource.RLIMIT_AS)
    with pytest.raises(GerundError, match=message):
        language(template).encode_chat(HI)
    assert resource.getrlimit(resource.RLIMIT_AS) == limit


def test_a_worker_starts_without_the_text_libraries():
    code = "import sys, gerund_daemon.worker.loop; print({'jinja2', 'tokenizers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
