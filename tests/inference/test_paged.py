"""The paged cache's books, with mixers whose states spell out the tokens that they have seen."""

from itertools import pairwise
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from fleetx.inference.cache import kept, paged
from fleetx.ops.runtime import native

LONGEST = 400  # of a sequence
MARGIN, STATE = kept.MARGIN, kept.STATE_TOKENS


class Model:
    """A token's state is the token, and a sequence's is its length and then all its tokens."""

    layer_name, state_shape, state_shapes = "only", (1,), [(1 + LONGEST,)]

    def __init__(self, cached_tokens, is_recurrent=True, border=None):
        self.cache = paged.PagedCache(cached_tokens, border, is_recurrent)
        self.is_recurrent, self.sequences, self.computed = is_recurrent, [], 0

    def start(self, prompts, joins=False):
        """Checks what the mixers have seen, and returns how many tokens that took."""
        self.sequences = [*(self.sequences if joins else []), *prompts]
        self.computed, seen = 0, []
        for tokens, places in self.cache.prefills(prompts, joins):
            found = self.run(tokens)
            seen += [found[place] for place in places]
        assert seen == prompts
        return self.computed

    def advance(self, parents, tokens):
        self.sequences = [[*self.sequences[x], new] for x, new in zip(parents, tokens, strict=True)]
        assert [*self.run(self.cache.extend(parents, tokens)).values()] == self.sequences

    def run(self, tokens):
        """At the end of each piece, the tokens that lead there."""
        self.computed += tokens.size
        found = self.cache.mix(self, tokens.ravel())
        if self.is_recurrent:
            assert self.cache.recur(self, tokens.ravel()) == found
        return found

    def mix_paged(self, tokens, store, pages):
        pages.require_within(store)
        values, found = np.from_dlpack(store)[:, 0], {}
        starts = np.arange(len(tokens) + 1) if pages.starts is None else pages.starts
        for (start, stop), row, length in zip(pairwise(starts), *pages[:2], strict=True):
            values[row[length - (stop - start) : length]] = tokens[start:stop]
            found[stop - 1] = values[row[:length]].tolist()
        return found

    def mix_from_slots(self, tokens, stores, carry):
        carry.require_within(stores[0], len(tokens))
        states, found = np.from_dlpack(stores[0]), {}
        for (start, stop), source, target in zip(pairwise(carry.starts), *carry[1:], strict=True):
            before = states[source, 1:][: int(states[source, 0])].tolist() if source >= 0 else []
            found[stop - 1] = seen = [*before, *tokens[start:stop].tolist()]
            states[target, : 1 + len(seen)] = len(seen), *seen
        return found


def text(number, length):
    return [*range(1000 * number, 1000 * number + length)]


def random_prompts(random, earlier):
    """Most start as an earlier one does, and many end or part from it where a snapshot may lie."""
    for _ in range(random.randint(1, 5)):
        start = random.choice(earlier[-6:])
        start = start[: max(0, len(start) - random.choice([0, 0, 1, MARGIN, 50, 999]))][:250]
        more = random.choice([0, 1, 7, MARGIN, MARGIN + 1, 3 * MARGIN, 90])
        earlier.append(start + [random.randrange(3)] * more or [0])
        yield earlier[-1]


@pytest.mark.parametrize("is_recurrent", [True, False])
@pytest.mark.parametrize("cached_tokens", [0, 2 * STATE, 4 * STATE, 16 * STATE])
@pytest.mark.parametrize(("pass_tokens", "border"), [(20, None), (64, 100), (1024, None)])
def test_each_sequence_sees_its_own_tokens_whatever_else_happens(
    is_recurrent, cached_tokens, pass_tokens, border, monkeypatch
):
    monkeypatch.setattr(paged, "_PASS_TOKENS", pass_tokens)
    model, most_live = Model(cached_tokens, is_recurrent, border), 0
    random, earlier = Random(cached_tokens + pass_tokens), [[0]]
    for _ in range(150 if is_recurrent else 50):
        live, chance = range(len(model.sequences)), random.random()
        if live and chance < 0.4:
            parents = random.choices(live, k=random.randint(1, 6))
            model.advance(parents, random.choices(range(9), k=len(parents)))
        elif chance < 0.9:
            model.start([*random_prompts(random, earlier)], joins=bool(live) and chance < 0.7)
        else:  # a prefill that is interrupted before its first pass
            next(model.cache.prefills(prompts := [*random_prompts(random, earlier)], joins=False))
            model.sequences, most_live = [], max(most_live, len(prompts))
        most_live, entries = max(most_live, len(model.sequences)), model.cache.kept.entries
        held = {slot for entry in entries for slot in entry.slots.tolist()}
        assert len(held) + is_recurrent * STATE * len(entries) <= cached_tokens
        assert model.cache.state_slots.capacity <= 1.5 * (most_live + 2 * cached_tokens / STATE)


def test_a_repeated_prompt_and_a_next_turn_start_near_the_end_of_the_prompt_before():
    model, opening, prompt = Model(4096), [1, 2, 3, 4], text(0, 100)
    assert model.start([prompt + opening]) == 104
    assert model.start([prompt + opening]) == MARGIN
    for turn in range(1, 5):  # the template drops the opening of the answers that have been given
        prompt += text(turn, 50)
        assert model.start([prompt + opening]) == 50 + MARGIN


def test_a_system_prompt_is_found_again_once_two_prompts_have_shown_where_it_ends():
    model, system = Model(4 * STATE), text(0, 200)
    costs = [model.start([system + text(number, 60)]) for number in range(1, 20)]
    assert costs == [260, 260, *[60 + MARGIN] * 17]


def test_a_batch_computes_a_common_beginning_once_and_leaves_it_for_the_next():
    model, system = Model(4096), text(0, 200)
    assert model.start([system + text(number, 60) for number in range(1, 80)]) == 200 + 79 * 60
    assert model.start([system + text(80, 60)]) == 60 + MARGIN


def test_of_a_prompt_that_is_too_long_to_keep_the_beginning_is_kept():
    model = Model(STATE + 100)
    assert [model.start([text(0, 300)]) for _ in range(3)] == [300, 200, 200]


def test_slots_that_prompts_share_count_once():
    model, system = Model(300, is_recurrent=False), text(0, 200)
    prompts = [system + text(number, 20) for number in range(1, 6)]
    assert [model.start([prompt]) for prompt in prompts * 2] == [220, *[20] * 4, *[1] * 5]


def test_a_search_needs_a_state_for_each_of_its_sequences():
    (model := Model(0)).start([[1]])
    search = SimpleNamespace(prompt=[0] * 10, width=3, reserved=5)
    assert model.cache.most_bytes([search] * 2) == 2 * 4 * (10 + 3 * 5 + 3 * (1 + LONGEST))


def test_memory_stays_bounded_while_prompts_come_and_go(monkeypatch):
    sizes, empty = [], native.empty
    monkeypatch.setattr(native, "empty", lambda *shape: sizes.append(shape) or empty(*shape))
    model = Model(4 * STATE)
    for number in range(100):
        model.start([text(number, 80)], joins=number > 0)
        model.advance([len(model.sequences) - 1] * 2, [1, 2])
    assert max(slots for slots, size in sizes if size == 1) < 4 * STATE
    assert max(slots for slots, size in sizes if size > 1) <= 1.5 * (3 + 4)
