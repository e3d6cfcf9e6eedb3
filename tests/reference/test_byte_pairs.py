import random

from gputok.reference.byte_pairs import merge, merge_with_heap


def rule_of(*merges):
    table = {pair: (rank, "".join(pair)) for rank, pair in enumerate(merges)}
    return lambda left, right: table.get((left, right))


def test_worked_examples():
    assert merge("lower", rule_of(("l", "o"), ("lo", "w"), ("e", "r"))) == ["low", "er"]
    assert merge("aaa", rule_of(("a", "a"))) == ["aa", "a"]
    assert merge("abc", rule_of(("b", "c"), ("a", "b"))) == ["a", "bc"]
    assert merge("", rule_of()) == merge_with_heap("", rule_of()) == []


def test_heap_agrees_with_the_textbook_loop():
    for seed in range(300):
        rng = random.Random(seed)
        tokens, merges = ["a", "b"], []
        for _ in range(rng.randint(1, 20)):
            merges.append((rng.choice(tokens), rng.choice(tokens[:4])))
            tokens.append("".join(merges[-1]))
        rng.shuffle(merges)
        text = "".join(rng.choices(tokens, k=8))
        assert merge_with_heap(text, rule_of(*merges)) == merge(text, rule_of(*merges)), seed


def test_heap_asks_about_each_symbol_a_bounded_number_of_times():
    asked = 0

    def doubling(left, right):
        nonlocal asked
        asked += 1
        return (left, left * 2) if left == right else None

    assert merge_with_heap([1] * 4096, doubling) == [4096]
    assert asked < 6 * 4096
