"""Chat templates in llama.cpp's engine: what is rewritten, what fails, and that llama-server agrees."""

import pytest

import ggufsmith
from ggufsmith.checks.programs import Programs
from ggufsmith.core.jinja import engine
from ggufsmith.core.jinja.conversations import PLAIN
from ggufsmith.runtime.chat.templates import ChatTemplate
from vocabularies import TEMPLATE, edit_json

REWRITTEN = {
    "a token that it is not given": "{{ pad_token }}",
    "tools that are none": "{% if tools is not none %}You have tools.{% endif %}",
    "documents that are none": "{{ 'None.' if documents is none else 'Some.' }}",
    "a prompt flag that is false": "{{ add_generation_prompt | tojson }}",
    "an escape": r"{{ '\u00e9\d' }}",
    "raw": "a {% raw %}{{ 'b' }}\n{% endraw %}\nc",
    "sameas": "{{ 'y' if add_generation_prompt is sameas true else 'n' }}",
    "a test without brackets": "{{ 'y' if messages[0].role is equalto 'user' else 'n' }}",
    "an operator as a test": "{{ messages | selectattr('role', '!=', 'user') | list | length }}",
    "an index after a dot": "{{ messages.0.role }}",
    "a bare default": "{{ absent | default }}",
    "a printed object": "{% set o = {'a': [1, messages[0].role]} %}{{ o }}",
    "a mapped filter": "{% set words = ['a', messages[0].role] %}\n  {{ words | map('upper') | join('+') }}\n",
    "mapped filters in a macro": (
        "{% macro both(o) %} x\n  {{- (o.a | map('int') | list | last) ~ (o['b'] | map('trim') | join) -}}"
        " y{% endmacro %}{{ both({'a': ['1', '3'], 'b': [' c ']}) }}{{ both({'a': ['2']}) }}"
    ),
}
FAILING = {
    r"{{ m[\"content\"] }}": "not valid Jinja",
    "{{ raise_exception('never') }}": "never",
    "{{ messages | map(attribute='role') | map('upper') | join }}": "lacks map('upper')",
    "{{ words | map('upper') | join if words is sequence }}": "lacks map('upper')",
    "{% if messages | length > 9 %}{{ messages | unique | list }}{% endif %}": "lacks the filter unique",
    "{{ 7 // 2 }}": "lacks the operator //",
    "{% with a = 1 %}{{ a }}{% endwith %}": "lacks the tag with",
    "{{ messages[0].content.removeprefix('a') }}": "lacks the function removeprefix",
    "{{ messages[0].content.replace('a', 'b', 1) }}": "lacks replace with a count",
    "{{ messages[0].role.startswith(('u', 's')) }}": "lacks startswith with several",
    "{{ messages[0] | tojson(sort_keys=true) }}": "lacks tojson with sort_keys",
    "{{ messages | selectattr('name', 'defined') | list | length }}": "lacks selecting by",
    "{{ messages[0] | string }}": "llama.cpp renders",
    "{{ messages[-1].content | length }}": "llama.cpp renders",
    "{{ messages[0].content.split() | length }}": "llama.cpp renders",
    "{% for m in messages %}{{ seen }}{% set seen = 'x' %}{% endfor %}": "llama.cpp renders",
}
KEPT = [
    "{% set ns = namespace(n=0) %}{% for m in messages if m.role != 'system' %}{% set ns.n = ns.n + loop.index %}"
    "{% endfor %}{{ ns.n ~ '.' }}{{ messages[::-1] | map(attribute='role') | join('+') | upper }}",
    "{% macro tag(name, end='>') %}<{{ name | capitalize }}{{ end }}{% endmacro %}{{ tag(messages[0].role) }}",
    "{{ [{'a': 1}] | tojson(indent=2) | indent(3) }}{% for k, v in messages[0] | dictsort %}{{ k }}{% endfor %}",
    "{% generation %}{{ messages[-1]['content'].split('2')[-1].lstrip() }}{% endgeneration %}",
]


@pytest.fixture
def verified(copy_of):
    def verify(start, **options):
        folder = copy_of("granite")
        edit_json(folder / "tokenizer_config.json", chat_template=start + TEMPLATE, pad_token="<|turn|>")
        file = ggufsmith.convert(folder, folder / "out.gguf").path
        return file, {check.name: check for check in ggufsmith.verify(file, folder, **options).checks}

    return verify


@pytest.mark.parametrize("start", [*REWRITTEN.values(), *KEPT], ids=[*REWRITTEN, *"abcd"])
def test_llama_server_gives_transformers_prompts(programs, without_torch, verified, start):
    file, checks = verified(start, llama_cpp=programs)
    assert (checks["chat template"].status, checks["llama.cpp"].status) == ("passed", "passed"), checks["llama.cpp"]
    assert "renders 3 conversations alike" in checks["llama.cpp"].detail
    assert (ggufsmith.inspect(file).metadata["tokenizer.chat_template"] == start + TEMPLATE) == (start in KEPT)


@pytest.mark.parametrize("start", FAILING)
def test_what_has_no_exact_equivalent_fails_by_name_even_without_a_source(without_torch, verified, start):
    file, checks = verified(start)
    assert (checks["chat template"].status, FAILING[start] in checks["chat template"].detail) == ("failed", True)
    assert not ggufsmith.verify(file).passed


@pytest.mark.parametrize("start", [start for start, cause in FAILING.items() if cause == "llama.cpp renders"])
def test_our_account_of_llama_cpp_s_quirks_is_llama_server_s(programs, verified, without_torch, start):
    file, conversation = verified(start)[0], PLAIN["three turns"]
    given = {"bos_token": "<|begin|>", "eos_token": "<|endoftext|>", "add_generation_prompt": True}
    with Programs.find(programs).serving(file, "-c", 256, "--jinja") as ask:
        theirs = ask("/apply-template", conversation)["prompt"]
    assert engine.render(start + TEMPLATE, given | conversation, "2025-01-01") == theirs


CHANNELS = (
    "{% for m in messages %}{% if '<|channel|>' in m.content and m.role == 'assistant' %}{{ raise_exception('tags') }}"
    "{% endif %}[{{ m.thinking }}|{{ m.content }}]{% endfor %}"
)
THOUGHT = "<|channel|>analysis<|message|>1 < 2<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("answer", "turn"),
    [
        ("Yes.", "[|Yes.]"),
        (THOUGHT + "<|channel|>final<|message|>Yes.\nIt is.", "[1 < 2|Yes.\nIt is.]"),
        (THOUGHT + "<|channel|>commentary to=f <|constrain|>json<|message|>{}", "[1 < 2|{}]"),
        (THOUGHT + "<|channel|>fin", "[1 < 2|]"),
        ("<|channel|>analysis<|message|>Cut sh", "[Cut sh|]"),
    ],
)
def test_an_answer_in_harmony_s_channels_goes_back_into_the_template(answer, turn):
    messages = [{"role": "assistant", "content": answer}, {"role": "user", "content": "<|channel|>"}]
    assert ChatTemplate(CHANNELS, {}).render(messages) == turn + "[|<|channel|>]"


def test_an_answer_that_only_mentions_a_channel_is_kept_whole():
    template = ChatTemplate("{{ messages[0].content }}<|channel|>", {})
    assert template.render([{"role": "assistant", "content": "Use <|channel|>."}]) == "Use <|channel|>.<|channel|>"
