"""The endpoints under /v1."""

import base64
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import accumulate, chain

from ggufsmith.runtime.generation.generator import Completion, Prompt, Scored
from ggufsmith.runtime.generation.infill import infill_prompt
from ggufsmith.serving.engine import Call, Engine, Json
from ggufsmith.serving.native import timings_of
from ggufsmith.serving.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Generation,
    RerankRequest,
    each_input,
)

Choice = Callable[[int, str, list[Scored]], Json]  # from an index, a text and its tokens


def chat_completions(engine: Engine, request: ChatRequest, call: Call) -> Json | None:
    variables = (request.chat_template_kwargs or {}) | {"tools": request.tools}
    text = engine.generator.template.render([m.plain() for m in request.messages], True, datetime.now(), variables)
    log_probs = (request.top_logprobs or 0) if request.logprobs else None
    begun = set[int]()

    def token(index: int, log_prob: float | None) -> Json:
        data = engine.tokenizer.piece(index, special=True)
        return {"token": data.decode(errors="replace"), "logprob": log_prob, "bytes": list(data)}

    def choice(index: int, text: str, tokens: list[Scored]) -> Json:
        message = {"content": text} if index in begun else {"role": "assistant", "content": text}
        begun.add(index)
        scores = None
        if log_probs is not None:
            tops = [[token(*pair) for pair in scored.likeliest.items()] for scored in tokens]
            scores = {
                "content": [
                    token(t.token, t.log_prob) | {"top_logprobs": top} for t, top in zip(tokens, tops, strict=True)
                ]
            }
        return {"delta" if request.stream else "message": message, "logprobs": scores}

    prompts = _prompts(engine, request, [engine.tokenizer.encode(text, False)], log_probs, False)
    return _answer(engine, request, call, prompts, "chat.completion" + (".chunk" if request.stream else ""), choice)


def completions(engine: Engine, request: CompletionRequest, call: Call) -> Json | None:
    def ids_of(prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str) and request.suffix is not None:
            return infill_prompt(engine.tokenizer, engine.name, prompt, request.suffix, [])
        return engine.generator.text_ids(prompt) if isinstance(prompt, str) else prompt

    def spelling(token: int) -> str:
        data = engine.tokenizer.piece(token, special=True)
        return (
            text
            if "\ufffd" not in (text := data.decode(errors="replace"))
            else "bytes:" + "".join(f"\\x{b:02x}" for b in data)
        )

    def choice(index: int, text: str, tokens: list[Scored]) -> Json:
        if request.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets = list(
            accumulate(
                (len(engine.tokenizer.piece(t.token).decode(errors="ignore")) for t in tokens), initial=ends[index]
            )
        )
        ends[index] = offsets.pop()
        tops = [
            None if t.log_prob is None else {spelling(i): p for i, p in (t.likeliest | {t.token: t.log_prob}).items()}
            for t in tokens
        ]
        scores = {"tokens": [spelling(t.token) for t in tokens], "token_logprobs": [t.log_prob for t in tokens]}
        return {"text": text, "logprobs": scores | {"top_logprobs": tops, "text_offset": offsets}}

    ends = Counter[int]()
    prompts = _prompts(
        engine, request, list(map(ids_of, each_input(request.prompt))), request.logprobs, bool(request.echo)
    )
    return _answer(engine, request, call, prompts, "text_completion", choice)


def _prompts(
    engine: Engine, request: Generation, inputs: list[list[int]], log_probs: int | None, echo: bool
) -> list[Prompt]:
    """All are checked before any runs."""
    prompts = [
        Prompt(
            ids,
            request.sampling(engine.model, choice),
            request.max_tokens,
            request.stops,
            request.ignore_eos,
            log_probs,
            echo,
        )
        for ids in inputs
        for choice in range(request.n or 1)
    ]
    for prompt in prompts:
        engine.generator.check(prompt)
    return prompts


def _answer(
    engine: Engine, request: Generation, call: Call, prompts: list[Prompt], kind: str, choice: Choice
) -> Json | None:
    head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": call.created, "model": engine.name}
    choices = list[Json]()
    results = list[Completion]()
    for index, prompt in enumerate(prompts):
        texts = list[str]()
        scored = list[Scored]()

        def listen(
            text: str, tokens: list[Scored], index: int = index, texts: list[str] = texts, scored: list[Scored] = scored
        ) -> None:
            texts.append(text)
            scored += tokens
            if request.stream and (text or (tokens and tokens[-1].log_prob is not None)):
                call.send(head | {"choices": [{"index": index, **choice(index, text, tokens), "finish_reason": None}]})

        results.append(result := engine.generator.complete(prompt, listen, call.check))
        content = choice(index, "", []) if request.stream else choice(index, "".join(texts), scored)
        choices.append({"index": index, **content, "finish_reason": "length" if result.finish == "length" else "stop"})
        if request.stream:
            call.send(head | {"choices": choices[-1:], "timings": timings_of(result)})
    usage = _usage(results, request.n or 1)
    if not request.stream:
        return head | {"choices": choices, "usage": usage, "timings": timings_of(results[-1])}
    if request.stream_options and request.stream_options.include_usage:
        call.send(head | {"choices": [], "usage": usage})
    return None


def _usage(results: Sequence[Completion], choices: int) -> Json:
    read = sum(r.timings.prompt_tokens for r in results[::choices])
    written = sum(len(r.ids) for r in results)
    cached = {"cached_tokens": sum(r.timings.cached_tokens for r in results[::choices])}
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": cached,
    }


def embeddings(engine: Engine, request: EmbeddingRequest, call: Call) -> Json:
    sequences = [engine.tokenizer.encode(item) if isinstance(item, str) else item for item in each_input(request.input)]
    engine.tokenizer.check_ids(chain(*sequences))
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row).decode() if request.encoding_format == "base64" else row.tolist(),
        }
        for index, row in enumerate(engine.embedder.embed(sequences, True, call.check))
    ]
    return {"object": "list", "model": engine.name, "data": data, "usage": _input_usage(sequences)}


def rerank(engine: Engine, request: RerankRequest, call: Call) -> Json:
    pairs = [engine.tokenizer.encode_pair(request.query, document) for document in request.documents]
    scores = engine.embedder.rerank(pairs, call.check)
    results = [{"index": int(i), "relevance_score": float(scores[i])} for i in (-scores).argsort(kind="stable")]
    return {"object": "list", "model": engine.name, "results": results[: request.top_n], "usage": _input_usage(pairs)}


def _input_usage(sequences: list[list[int]]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, sequences)))
