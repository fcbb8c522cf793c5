"""What clients send. Unknown fields are ignored, but not those that ask for what the server cannot do."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.runtime.generation.sampling import Sampling

MOST_INPUTS = 2048
MOST_CHOICES = 16
MOST_LOG_PROBS = 100
MOST_STOPS = 64
LONGEST_STOP = 1024

Ids = list[StrictInt]
Inputs = str | Ids | Annotated[list[str | Ids], Field(max_length=MOST_INPUTS)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
LogProbs = Annotated[int, Field(ge=0, le=MOST_LOG_PROBS)]


def each_input(inputs: Inputs) -> list[Any]:
    """Each is a text or a list of ids."""
    return [inputs] if isinstance(inputs, str) or not inputs or isinstance(inputs[0], int) else list(inputs)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Generation(BaseModel):
    max_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | list[tuple[int, float | Literal[False]]] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] | None = None
    ignore_eos: bool = False
    n: int | None = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None

    def sampling(self, model: Model, choice: int = 0) -> Sampling:
        if self.grammar or self.json_schema is not None or (self.response_format or {}).get("type", "text") != "text":
            raise InputError("grammars and JSON formats are not supported")
        names = {"top_k", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "presence_penalty", "repeat_last_n"}
        biases = {token: -1e6 if bias is False else bias for token, bias in dict(self.logit_bias or {}).items()}
        seed = None if self.seed in (None, -1) else abs(self.seed or 0) + choice
        return Sampling.of(model, **self.model_dump(include=names), temp=self.temperature, seed=seed, logit_bias=biases)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel, extra="allow"):
    role: str
    content: str | list[TextPart] | None = None

    def plain(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return self.model_dump() | {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class ChatRequest(Generation):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = False
    top_logprobs: LogProbs | None = None


class CompletionRequest(Generation):
    prompt: Inputs
    suffix: str | None = None
    echo: bool | None = False
    logprobs: LogProbs | None = None


class NativeRequest(Generation):
    prompt: str | Ids = ""
    n_probs: LogProbs = 0


class ExtraFile(BaseModel):
    filename: str = "tmp"
    text: str


class InfillRequest(NativeRequest):
    prompt: str = ""
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = []


class EmbeddingRequest(BaseModel):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: None = None


class RerankRequest(BaseModel):
    query: str
    documents: list[str] = Field(min_length=1, max_length=MOST_INPUTS)
    top_n: int | None = Field(None, ge=1)


class TokenizeRequest(BaseModel):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(BaseModel):
    tokens: Ids = []
