"""How closely generation, embeddings and reranking follow transformers, on real models."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr

import ggufsmith

# Model-written, about the first articles of WikiText-2's test set.
QUERIES = (
    "who is Robert Boulter",
    "which plays did Boulter act in",
    "when was Du Fu born",
    "what was the An Lushan rebellion",
    "why did Du Fu fail the civil service exam",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, required=True, help="wiki.test.raw")
passages = [line.strip()[:400] for line in parser.parse_args().text.read_text("utf-8").split("\n") if len(line) > 300]
passages = passages[:40]
torch.set_grad_enabled(False)


def load(name, kind):
    return name, transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32)


name, tokenizer, model = load("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM)
with tempfile.TemporaryDirectory() as folder:
    file = ggufsmith.convert(name, Path(folder, "model.gguf"), "F32").path
    for prompt in ("The history of the printing press begins", "def fibonacci(n):"):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        theirs = model.generate(ids, do_sample=False, max_new_tokens=64, eos_token_id=None)[0, ids.shape[1] :]
        ours = ggufsmith.run(file, prompt, temp=0, max_tokens=64, ignore_eos=True).ids
        print(f"Greedy tokens that are equal: {np.sum(theirs.numpy() == ours)} of 64")

name, tokenizer, model = load("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)
theirs = torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in passages])
cosines = torch.cosine_similarity(theirs, torch.tensor(ggufsmith.embed(name, passages).embeddings))
print(f"Least cosine of embeddings: {cosines.min():.6f}")

name, tokenizer, model = load("cross-encoder/ms-marco-MiniLM-L6-v2", transformers.AutoModelForSequenceClassification)
ours = np.array([ggufsmith.rerank(name, query, passages).scores for query in QUERIES])
pairs = [tokenizer([query] * len(passages), passages, return_tensors="pt", padding=True) for query in QUERIES]
for label, factor in (("token types set to 0", 0), ("the source's token types", 1)):
    theirs = np.array([model(**{**p, "token_type_ids": factor * p.token_type_ids}).logits[:, 0] for p in pairs])
    ranks = np.mean([spearmanr(*pair).statistic for pair in zip(ours, theirs, strict=True)])
    tops = np.sum(ours.argmax(axis=1) == theirs.argmax(axis=1))
    print(
        f"Reranking, with {label}: mean gap {np.abs(ours - theirs).mean():.3f}, rank correlation {ranks:.2f},", end=" "
    )
    print(f"the same best passage for {tops} of {len(QUERIES)} queries")
