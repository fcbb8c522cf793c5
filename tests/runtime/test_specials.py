import random

from ggufsmith.runtime.tokenizers.specials import Specials


def cut_one_token_at_a_time(text, ids, swallow):
    fragments = [text]
    for spelling in sorted(ids, key=lambda s: (-len(s.encode()), ids[s])):
        remaining, fragments = fragments[::-1], []
        while remaining:
            if isinstance(fragment := remaining.pop(), int) or spelling not in fragment:
                fragments.append(fragment)
                continue
            before, _, after = fragment.partition(spelling)
            fragments += [before, ids[spelling]]
            remaining.append(after.lstrip() if spelling in swallow else after)
    return [fragment for fragment in fragments if fragment != ""]


def test_one_pass_cuts_as_taking_the_longest_token_first_does():
    rng, letters = random.Random(0), "a^]é \n"
    for _ in range(2000):
        spellings = {"".join(rng.choices(letters, k=rng.randint(1, 3))): None for _ in range(rng.randint(0, 6))}
        ids, text = {s: i for i, s in enumerate(spellings)}, "".join(rng.choices(letters, k=30))
        swallow = [spelling for spelling in ids if rng.random() < 0.3]
        assert [f for f in Specials(ids, swallow).cut(text) if f != ""] == cut_one_token_at_a_time(text, ids, swallow)
