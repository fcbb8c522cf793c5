"""What ggufsmith 0.3.0 wrote: report version 2, and a card with no record of its generated text."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ggufsmith.core.files import fingerprint, sha256_of
from ggufsmith.core.threads import parallel_map

_FILE = r"[\w.+-]+"
_COLUMNS = "Size|Bits per weight|Perplexity|KL divergence|Top-1 agreement|Cosine similarity|Rank agreement|Checks"
_GENERATED = re.compile(
    "|".join((
        rf"# `{_FILE}` in GGUF",
        r"Quantized and validated with ggufsmith [\d.]+ `report\.json` holds the settings and every measurement\.",
        rf"\| Preset +\|( ({_COLUMNS}) +\|)+|\|( -+ \|)+",
        r"\| [A-Z\d_]+ +\|( [-\d.±% kMGBnaif]+\|)+ (source|passed|FAILED) +\|",
        rf"Measured against the source on \d+ chunks of \d+ tokens of `{_FILE}`\. A file that failed .* not included\.",
        r"Tensor types were reallocated, within the preset's size, in [\w\\, ]+\.",
        r"!\[Loss against file size\]\(divergence\.svg\)",
        r"## Which file fits|## Run it|With llama\.cpp:|With Ollama:|```sh|```",
        r"The file that loses least in each size of RAM or VRAM, with a context of 4096 tokens .* for buffers\.",
        rf"\| Memory from +\| File +\| Needs about +\||\| \d+ GiB +\| `{_FILE}` +\| [\d.]+ .B +\|",
        rf"llama-(cli|server --embeddings) -(hf|m) \S+|llama-gguf-split --merge {_FILE} {_FILE}",
        rf"ollama (pull|run|create) \S+|echo 'FROM \./{_FILE}' > Modelfile",
    ))
)  # fmt: skip
_HASHED_SINCE = ("sentence_bert_config.json", "config_sentence_transformers.json", "tekken.json")


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """There, one run made every file, so each gets that run's settings."""
    settings = stored["settings"]
    text = stored["calibration"]
    origin = {key: stored[key] for key in ("name", "hub_id", "revision")}
    origin |= {"weights_sha256": None, "keys": {}}
    calibration = text and {"text": text, "imatrix_sha256": None, "most_chunks": text["chunks"]}
    calibration = text and calibration | {"parse_special": settings["parse_special"], "bundled": False}
    guided = {"source": origin, "effort": stored["effort"], "calibration": calibration, "rules": []}
    validation = {key: stored[key] for key in ("ggufsmith_version", "source_sha256", "evaluation")}

    def with_history(file: dict[str, Any]) -> dict[str, Any]:
        is_plain = file["preset"] in ("Q8_0", "F16", "BF16", "F32")
        making = guided | {"effort": "fast", "calibration": None} if is_plain else guided
        return file | {
            "effort": making["effort"],
            "making": making,
            "labelling": {"keys_sha256": "", "shared": "", "split_max_size": settings["split_max_size"]},
            "validation": validation | {"max_kld": None, "llama_cpp": False},
        }

    is_encoder = stored["architecture"] == "bert"
    return {key: value for key, value in stored.items() if key != "job"} | {
        "files": list(map(with_history, stored["files"])),
        "imatrix_making": guided if stored["imatrix"] else None,
        "usage": {"kind": "embedder" if is_encoder else "completion"},
        "front_matter": {},
        "generated_card": None,
    }


def source_sha256(files: Iterable[Path]) -> str:
    """Its digest of a source, which covered names and small files too."""
    hashed = [path for path in set(files) if path.name not in _HASHED_SINCE and "LogitScore" not in path.parent.name]
    return fingerprint(sorted(zip((path.name for path in hashed), parallel_map(sha256_of, hashed), strict=True)))


def front_matter(licence: dict[str, str], hub_id: str | None) -> dict[str, object]:
    lineage = {"base_model": hub_id, "base_model_relation": "quantized"}
    return {"tags": ["gguf", "ggufsmith", "imatrix"], **licence, **lineage}


def written_by_hand(body: str, notes: Iterable[str]) -> str:
    """A card without the paragraphs that are as it generated them. `notes` are the report's differences."""
    noted = {f"Note: {note}.".replace("\\", "") for note in notes}

    def without_generated(paragraph: re.Match[str]) -> str:
        lines = paragraph[0].strip("\n").split("\n")
        is_ours = [bool(_GENERATED.fullmatch(line)) or line.replace("\\", "") in noted for line in lines]
        if all(is_ours):
            return ""
        is_edited_table = any(line.startswith("|") and not ours for line, ours in zip(lines, is_ours, strict=True))
        if is_edited_table or lines[0].startswith("```"):  # an edited line needs the rest around it
            return paragraph[0]
        return "".join(line + "\n" for line, ours in zip(lines, is_ours, strict=True) if not ours) + "\n"

    return re.sub(r"(?ms)^```.*?^```$\n*|^(?:(?!```)[^\n]+\n?)+\n*", without_generated, body).strip("\n")
