"""The endpoints that llama.cpp's server has of its own."""

from ggufsmith.runtime.generation.generator import Completion, Prompt, Scored
from ggufsmith.runtime.generation.infill import infill_prompt
from ggufsmith.serving.engine import Call, Engine, Json
from ggufsmith.serving.requests import DetokenizeRequest, InfillRequest, NativeRequest, TokenizeRequest

_STOP_TYPES = {"token": "eos", "string": "word", "length": "limit"}


def completion(engine: Engine, request: NativeRequest, call: Call) -> Json | None:
    ids = engine.generator.text_ids(request.prompt) if isinstance(request.prompt, str) else request.prompt
    return _answer(engine, request, call, ids)


def infill(engine: Engine, request: InfillRequest, call: Call) -> Json | None:
    extra = [(file.filename, file.text) for file in request.input_extra]
    ids = infill_prompt(
        engine.tokenizer, engine.name, request.input_prefix, request.input_suffix, extra, request.prompt
    )
    return _answer(engine, request, call, ids)


def tokenize(engine: Engine, request: TokenizeRequest, call: Call) -> Json:
    ids = engine.tokenizer.encode(request.content, request.add_special, request.parse_special)

    def with_piece(token: int) -> Json:
        text = (data := engine.tokenizer.piece(token, special=True)).decode(errors="ignore")
        return {"id": token, "piece": text if text.encode() == data else list(data)}

    return {"tokens": list(map(with_piece, ids)) if request.with_pieces else ids}


def detokenize(engine: Engine, request: DetokenizeRequest, call: Call) -> Json:
    engine.tokenizer.check_ids(request.tokens)
    return {
        "content": b"".join(engine.tokenizer.piece(t, special=True) for t in request.tokens).decode(errors="replace")
    }


def timings_of(result: Completion) -> Json:
    timings = result.timings
    return {
        "cache_n": timings.cached_tokens,
        "prompt_n": timings.prompt_tokens - timings.cached_tokens,
        "prompt_ms": 1000 * timings.prompt_seconds,
        "prompt_per_second": timings.prompt_rate,
        "predicted_n": timings.generated_tokens,
        "predicted_ms": 1000 * timings.generation_seconds,
        "predicted_per_second": timings.generation_rate,
    }


def _answer(engine: Engine, request: NativeRequest, call: Call, ids: list[int]) -> Json | None:
    def token(index: int, log_prob: float | None) -> Json:
        data = engine.tokenizer.piece(index, special=True)
        return {"id": index, "token": data.decode(errors="replace"), "bytes": list(data), "logprob": log_prob}

    def part(text: str, tokens: list[Scored]) -> Json:
        content: Json = {"index": 0, "content": text, "tokens": [scored.token for scored in tokens], "stop": False}
        if request.n_probs:
            content["completion_probabilities"] = [
                token(t.token, t.log_prob) | {"top_logprobs": [token(*pair) for pair in t.likeliest.items()]}
                for t in tokens
            ]
        return content

    def listen(text: str, tokens: list[Scored]) -> None:
        scored.extend(tokens)
        if request.stream:
            call.send(part(text, tokens))

    scored = list[Scored]()
    sampling = request.sampling(engine.model)
    prompt = Prompt(ids, sampling, request.max_tokens, request.stops, request.ignore_eos, request.n_probs or None)
    result = engine.generator.complete(prompt, listen, call.check)
    last = (part("", []) if request.stream else part(result.text, scored)) | {
        "stop": True,
        "model": engine.name,
        "stop_type": _STOP_TYPES[result.finish],
        "stopping_word": result.stop_string or "",
        "tokens_predicted": len(result.ids),
        "tokens_evaluated": len(ids),
        "tokens_cached": result.timings.cached_tokens,
        "truncated": False,
        "timings": timings_of(result),
    }
    if request.stream:
        call.send(last)
    return None if request.stream else last
