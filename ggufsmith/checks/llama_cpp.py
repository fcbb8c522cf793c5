"""Has llama.cpp itself load, prompt and score a file, and compares its results with our runtime's."""

import math
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np

from ggufsmith.checks.chat import Conversation
from ggufsmith.checks.check import Check
from ggufsmith.checks.programs import Ask, Programs, Refused
from ggufsmith.checks.tokens import AWKWARD_TEXTS
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_text
from ggufsmith.core.jinja.comparison import contrast
from ggufsmith.core.jinja.conversations import CHOICES, PLAIN, QUESTION
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.runtime.architectures import architecture_of, generates, gives_logits, is_causal
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.evaluation.agreement import pairs_from
from ggufsmith.runtime.evaluation.embedding import Embedder
from ggufsmith.runtime.evaluation.metrics import measure
from ggufsmith.runtime.evaluation.pooling import is_reranker
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import chunks_for, evaluation_chunks

NAME = "llama.cpp"
_CONTEXT = 64
_CHUNKS = 4
_PASSAGES = 8
_SERVER_CONTEXT = 1024
_CHARACTERS = 8000  # of the text, which llama.cpp tokenizes whole
_PROMPT_CHARACTERS = 64
_NOISE = 0.02  # what its F16 cache and its order of sums can change
_ERRORS = 4  # standard errors beyond that
_LEAST_COSINE = 0.99


def check_in_llama_cpp(programs: Programs | None, file: Model, source: Conversation, loss: float) -> Check:
    """`loss` is the file's own, since coarser rounding also magnifies the two runtimes' small differences."""
    if programs is None:
        return Check(NAME, "skipped", "llama-perplexity and llama-server are not on the PATH, nor given by --llama-cpp")
    try:
        if not gives_logits(file):
            return Check(NAME, "passed", _pooled(programs, file, loss))
        done = [_scored(programs, file, loss), *([_prompted(programs, file, source)] if generates(file) else [])]
        return Check(NAME, "passed", "; ".join(done))
    except Refused as refusal:
        return Check(NAME, "failed", f"in llama.cpp: {refusal}")


def _scored(programs: Programs, file: Model, kld: float) -> str:
    """Small batches keep a build with BLAS on the kernels that round inputs, as ours do."""
    context = min(_CONTEXT, file.get(".context_length", int))
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text(read_text(EVALUATION_TEXT)[:_CHARACTERS], "utf-8", newline="")
        (ours,) = measure([file], chunks_for(file, text, context, _CHUNKS))
        batch = 16 if is_causal(file) else context
        theirs = programs.score(
            file.files[0], "-f", text, "-c", context, "--chunks", _CHUNKS, "-b", context, "-ub", batch
        )
    detail = f"perplexity is {theirs:.3f}, and {ours.perplexity:.3f} in our runtime"
    if not abs(math.log(theirs / ours.perplexity)) <= _NOISE + _ERRORS * math.sqrt(2 * max(kld, 0) / ours.tokens):
        raise Refused(detail)
    return detail


def _prompted(programs: Programs, file: Model, source: Conversation) -> str:
    tokenizer = Tokenizer(file)
    prompt = QUESTION
    rendered = 0
    roles = {name.removesuffix("_token"): text for name, text in source.tokens.items()}
    template = ChatTemplate(source.templates.get(TEMPLATE_KEY, ""), roles)
    with programs.serving(file.files[0], "-c", _SERVER_CONTEXT, "--jinja") as ask:
        _compare_ids(ask, tokenizer)
        for name, conversation in PLAIN.items() if template.text else ():
            try:
                expected = template.render(conversation["messages"], True, datetime.now(), CHOICES)
            except InputError:  # it takes no system message, say
                continue
            prompt = ask("/apply-template", conversation | {"chat_template_kwargs": CHOICES})["prompt"]
            opening = "".join(tokenizer.tokens[index] for index in tokenizer.prefix)  # which it adds as a token
            if prompt != expected.removeprefix(opening) and prompt != expected:
                raise Refused(f"on {name}, it renders {contrast(prompt, expected.removeprefix(opening))}")
            rendered += 1
        letters = "root ::= [A-Za-z ]+"  # the server fails on an answer that is cut within a character
        ask(
            "/completion",
            {"prompt": prompt[-_PROMPT_CHARACTERS:], "n_predict": 2, "temperature": 0, "grammar": letters},
        )
    return f"it tokenizes alike, renders {rendered} conversations alike, and generates"


def _compare_ids(ask: Ask, tokenizer: Tokenizer) -> None:
    """On ASCII alone, since builds differ in their tables of Unicode."""
    text = "\n".join(text for text in AWKWARD_TEXTS if text.isascii() and text.replace("\n", "").isprintable())
    if ask("/tokenize", {"content": text, "add_special": True})["tokens"] != tokenizer.encode(text):
        raise Refused("it gives other token ids than our runtime")


def _pooled(programs: Programs, file: Model, loss: float) -> str:
    tokenizer = Tokenizer(file)
    passages = evaluation_chunks(file, EVALUATION_TEXT, None, _PASSAGES)
    embedder = Embedder(file, tokenizer)
    sizes = ("-c", _SERVER_CONTEXT, "-b", _SERVER_CONTEXT, "-ub", _SERVER_CONTEXT)
    with programs.serving(file.files[0], *sizes, "--reranking" if is_reranker(file) else "--embeddings") as ask:
        _compare_ids(ask, tokenizer)
        if not is_reranker(file):
            theirs = np.array([row["embedding"] for row in ask("/v1/embeddings", {"input": passages.tolist()})["data"]])
            cosine = float((embedder.embed(passages.tolist(), True) * theirs).sum(axis=1).mean())
            detail = f"its embeddings have a cosine of {cosine:.4f}"
            is_alike = cosine >= _LEAST_COSINE - loss
        else:
            pairs = [(query, text[: len(text) // 2]) for query, text in pairs_from(tokenizer, passages)]
            ours = embedder.rerank([tokenizer.encode_pair(*pair) for pair in pairs])
            answers = (ask("/rerank", {"query": query, "documents": [text]}) for query, text in pairs)
            gap = float(np.abs(ours - [answer["results"][0]["relevance_score"] for answer in answers]).mean())
            scale = 1.0 if architecture_of(file).ranks else max(1.0, float(np.abs(ours).mean()))
            detail = f"its scores have a mean gap of {gap:.3g}"
            is_alike = gap <= scale * (_NOISE + math.sqrt(2 * loss))
    if not is_alike:
        raise Refused(f"{detail} with our runtime's")
    return f"it tokenizes alike, and {detail} with our runtime's"
