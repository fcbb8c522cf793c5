from ggufsmith.core.model import Bytes, Floats, Ints
from ggufsmith.quant.formats.table import Format
from ggufsmith.quant.rounding.search import Search

def self_test() -> list[str]: ...
def encode(search: Search, source_type: int, source: Bytes, importance: Floats, out: Bytes) -> float: ...
def decode(format: Format, source: Bytes, out: Floats) -> None: ...
def cast(source: Bytes, source_type: int, out: Bytes, out_type: int) -> None: ...
def gptq_span(
    search: Search,
    trials: Floats,
    source: Floats,
    first: int,
    updates: Floats,
    costs: Floats,
    places: Ints,
    out: Bytes,
    errors: Floats,
) -> None: ...
