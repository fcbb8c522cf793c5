"""A source's whole tokenizer: its vocabulary, how it frames a text, what stops it, and its templates."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gguf import PoolingType

from ggufsmith.convertor import ranking
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Family, Keys
from ggufsmith.convertor.folders import Folders
from ggufsmith.convertor.purpose import Purpose
from ggufsmith.convertor.vocab.export import template_keys, tokenizer_keys
from ggufsmith.convertor.vocab.reading import VOCABULARY_FILES, read_vocabulary
from ggufsmith.convertor.vocab.settings import Settings
from ggufsmith.convertor.vocab.stops import stop_ids
from ggufsmith.convertor.vocab.vocabulary import Encoder, Vocabulary
from ggufsmith.core.errors import MALFORMED, InputError, blame
from ggufsmith.core.jinja import sandbox
from ggufsmith.core.vocabulary import KEY


@dataclass(frozen=True)
class SourceTokenizer:
    vocabulary: Vocabulary
    settings: Settings
    stops: list[int]  # the tokens on which generation ends
    keys: Keys
    differences: list[Difference]


def read_tokenizer(source: str, folders: Folders, family: Family, purpose: Purpose, config: Config) -> SourceTokenizer:
    with blame(f"{source}: a value in its tokenizer files is of the wrong kind", *MALFORMED):
        settings = Settings.read(folders, family.dialect, purpose.lowercase)
        rows = config.size("vocab_size")
        vocabulary = read_vocabulary(folders.holding(*VOCABULARY_FILES), settings, rows)
        if purpose.lowercase and vocabulary.model != "bert":
            config.refuse("sentence_bert_config.json has do_lower_case, and llama.cpp lowers only WordPiece's text")
        differences = list(vocabulary.differences)
        if purpose.generates and vocabulary.eos is not None:
            differences.append(Difference("the source puts EOS after every text, and a file that generates must not"))
            vocabulary = _open_ended(vocabulary, settings)
        if not settings.templates and (built_in := vocabulary.template or family.dialect.template(vocabulary.ids)):
            settings = replace(settings, templates={"default": built_in})
        templates = dict(settings.templates)

        endings = _turn_endings(source, settings, vocabulary) if purpose.generates else None
        generation = folders.merged_json("generation_config.json")
        stops, changes = stop_ids(vocabulary, settings, config, generation, endings or ("", ""))
        keys = tokenizer_keys(vocabulary, settings, config, stops, rows)
        if endings:
            templates = {name: _ported(source, text, keys, settings) for name, text in templates.items()}
            if templates != settings.templates:
                changes.append(Difference("the chat template is rewritten, to give the same prompts in llama.cpp"))
        if purpose.pooling == PoolingType.RANK and not family.is_encoder:
            templates["rerank"] = ranking.pair_prompt(purpose, settings, config)
    differences += changes if purpose.generates else []
    return SourceTokenizer(vocabulary, settings, stops, keys | template_keys(templates), differences)


def _open_ended(vocabulary: Vocabulary, settings: Settings) -> Vocabulary:
    """The token that it appended stays the end of text, unless another is named."""
    assert vocabulary.eos is not None
    roles = {} if settings.roles.get("eos") in vocabulary.ids else {"eos": vocabulary.eos}

    def encoder(without: Collection[str]) -> Encoder:
        encode = vocabulary.encoder(without)
        return lambda text: encode(text)[:-1]

    return replace(vocabulary, eos=None, encoder=encoder, roles=roles | vocabulary.roles)


def _turn_endings(source: str, settings: Settings, vocabulary: Vocabulary) -> tuple[str, str] | None:
    """None without a template that renders. One that does not is kept as it is, for the checks to fail."""
    template = settings.templates.get("default")
    tokens = {"bos_token": "", "eos_token": ""}
    if (eos := vocabulary.roles.get("eos")) in vocabulary.tokens:
        tokens["eos_token"] = vocabulary.tokens[eos].text
    try:
        return sandbox.turn_endings(source, template, tokens | settings.variables) if template else None
    except InputError:
        return None


def _ported(source: str, template: str, keys: Keys, settings: Settings) -> str:
    tokens = keys[KEY + "tokens"]
    assert isinstance(tokens, list)
    ids = {role: keys.get(f"{KEY}{role}_token_id") for role in ("bos", "eos")}
    given = {f"{role}_token": tokens[index] if isinstance(index, int) else None for role, index in ids.items()}
    try:
        return sandbox.ported(source, template, given, settings.variables)
    except InputError:  # a named template may need more than a conversation
        return template
