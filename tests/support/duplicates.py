"""Documents with planted copies, and what brute force says of them."""

import random
from collections import Counter, defaultdict


def shingles(ids):
    return {tuple(ids[at : at + 5]) for at in range(max(len(ids) - 4, 1))}


def similarity(one, other):
    one, other = shingles(one), shingles(other)
    return len(one & other) / len(one | other)


def edit(rng, ids, changes):
    ids = list(ids)
    for _ in range(changes):
        at = rng.randrange(len(ids) + 1)
        ids[at : at + rng.randrange(2)] = [rng.randrange(1, 60_000)] * rng.randrange(2)
    return ids


def planted(seed, count):
    """Of any length, some repetitive, and many made from an earlier one, which may itself be a copy."""
    rng, documents = random.Random(seed), []
    while len(documents) < count:
        if documents and rng.random() < 0.6:
            source = rng.choice(documents)
            documents.append(edit(rng, source, rng.randrange(2 + len(source) // 30)))
        else:
            vocabulary = range(1, rng.choice([4, 60_000, 60_000]))
            documents.append(rng.choices(vocabulary, k=rng.choice([0, 1, 4, 5, 6, 12, 30, 90, 200, 400])))
    return documents


def rows_of(clean):
    return list(zip(*clean.removed().drop_columns("match_source").to_pydict().values(), strict=True))


def check_against_brute_force(documents, clean, threshold):
    """Fails for any wrong removal. Gives how many went of those that are 0.05 past the threshold, and their number."""
    rows = {document: rest for document, *rest in rows_of(clean)}
    assert list(rows) == sorted(rows)
    assert [ids.tolist() for ids in clean] == [ids for at, ids in enumerate(documents) if at not in rows]
    holders, sizes, found, wanted = defaultdict(list), {}, 0, 0
    for at, ids in enumerate(documents):
        own = shingles(ids)
        common = Counter(other for shingle in own for other in holders[shingle])
        staying = {other: count / (len(own) + sizes[other] - count) for other, count in common.items()}
        if max(staying.values(), default=0) >= min(threshold + 0.05, 1):
            found, wanted = found + (at in rows), wanted + 1
        if at in rows:
            reason, match, claimed = rows[at]
            assert claimed == staying[match] >= threshold
            assert (reason == "exact") == (ids == documents[match])
        else:
            assert all(ids != documents[other] for other in staying)
            sizes[at] = len(own)
            for shingle in own:
                holders[shingle].append(at)
    return found, wanted
