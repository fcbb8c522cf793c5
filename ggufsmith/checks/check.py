from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str

    @staticmethod
    def of(name: str, failure: str | None, otherwise: str) -> "Check":
        return Check(name, "failed", failure) if failure else Check(name, "passed", otherwise)
