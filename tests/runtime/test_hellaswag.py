import re

import numpy as np
import pytest

import ggufsmith
from checkpoints import logits_of
from ggufsmith.core.reader import read_gguf
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.runtime.backends.cpu.scores import log_softmax
from ggufsmith.runtime.evaluation.hellaswag import read_tasks
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    rng, words, lines = np.random.default_rng(0), EVALUATION_TEXT.read_text("utf-8").split()[:900], []
    for _ in range(90):
        context, *endings = (" ".join(rng.choice(words, rng.integers(1, 6))) for _ in range(5))
        lines += [context, str(rng.integers(4)), *endings]
    (path := tmp_path_factory.mktemp("tasks") / "tasks.txt").write_text("\n".join(lines) + "\n", "utf-8")
    return path


@pytest.mark.parametrize("name", ["llama-spm", "granitemoe"])
def test_the_same_tasks_score_as_in_llama_perplexity(llama_cpp, converted, tasks, name):
    options = ("--hellaswag", "--hellaswag-tasks", 60, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    output = llama_cpp("perplexity", "-m", converted(name), "-f", tasks, *options, ending="\n60\t")
    for count in (7, 23, 60):
        ours = ggufsmith.evaluate(converted(name), hellaswag=tasks, hellaswag_tasks=count)
        theirs = re.search(rf"\n{count}\t([\d.]+)%\t\[([\d.]+)%, ([\d.]+)%", output).groups()
        assert [ours.hellaswag, ours.hellaswag_low, ours.hellaswag_high] == pytest.approx(
            np.float64(theirs) / 100, abs=1e-5
        )


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "rwkv6", "qwen3.5-moe", "gemma4-e", "gpt-oss", "deepseek-v3"])
def test_sharing_the_context_changes_no_choice(converted, tasks, name):
    model, right = read_gguf(converted(name)), 0
    for task in read_tasks(tasks, 20):
        four = [Tokenizer(model).encode(text) for text in task.texts]
        shared = next(i for i, column in enumerate(zip(*four, strict=False)) if len(set(column)) > 1)
        scores = [
            log_softmax(logits_of(model, np.array(ids)))[range(shared - 1, len(ids) - 1), ids[shared:]] for ids in four
        ]
        right += np.argmax([score.mean() for score in scores]) == task.answer
    assert ggufsmith.evaluate(converted(name), hellaswag=tasks, hellaswag_tasks=20).correct == right
