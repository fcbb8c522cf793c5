from ggufsmith.core.model import Bytes, Floats, Ints
from ggufsmith.quant.formats import Format
from ggufsmith.quant.search import Search

def self_test() -> list[str]: ...
def encode(search: Search, source_type: int, source: Bytes, importance: Floats, out: Bytes) -> float: ...
def decode(format: Format, source: Bytes, out: Floats) -> None: ...
def cast(source: Bytes, source_type: int, out: Bytes, out_type: int) -> None: ...
def feed_back(
    search: Search,
    trials: Floats,
    source: Floats,
    first: int,
    pushes: Floats,
    costs: Floats,
    places: Ints,
    out: Bytes,
    errors: Floats,
) -> None: ...
