"""The prefix cache's bookkeeping, against a device that stores which sequence each slot holds."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwise.engines.embedded.cache import slots_of
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.extensions import passes
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.prefix_scheduler import STATES_PER_ROW, PrefixScheduler
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.windows import WindowPool
from rollwise.records import Sample, SamplingParams

EOS, STOP = 8, 9
ENDINGS = Endings({EOS}, SimpleNamespace(decode=lambda ids, **_: "".join(map(str, ids))))
MAX_TOKENS = 80


class Device:
    """A slot or a state holds a hash of the weights' version and of all tokens up to its own."""

    def __init__(self, has_states=False, window=0):
        self.has_states, self.window = has_states, window
        self.slots, self.window_slots, self.states, self.version = {}, {}, {}, 0

    def hashes(self, tokens):
        found = [hash((self.version,))]
        for token in tokens:
            found.append(hash((found[-1], token)))
        return found

    def compute(self, sequence, start, slots, window_slots):
        """Write the tokens from `start` on, and check what they read. Return the written pages."""
        expected = self.hashes(sequence)[1:]
        pools = [(self.slots, slots, 0)]
        if self.window:
            pools.append((self.window_slots, window_slots, max(0, start + 1 - self.window)))
        for memory, table, oldest in pools:
            assert all(slot >= PAGE for slot in table[start : len(expected)])
            memory.update(zip(table[start:], expected[start:], strict=False))
            assert [memory[slot] for slot in table[oldest : len(expected)]] == expected[oldest:]
        return {slot // PAGE for slot in slots[start : len(expected)]}

    def prefill(self, requests, max_tokens):
        sequences = {id(r.extension.pages): r.inputs(r.rows[0]) for r in requests}
        for extensions in passes([request.extension for request in requests], max_tokens):
            assert sum(len(each.tokens) for each in extensions) <= max_tokens
            first = extensions[0]
            sources = (first.page_to_copy, first.window_page_to_copy)
            memories = (self.slots, self.window_slots)
            for memory, source, table in zip(memories, sources, first.tables, strict=True):
                for offset in range(PAGE if source else 0):
                    target = table[first.start // PAGE] * PAGE + offset
                    memory[target] = memory.get(source * PAGE + offset)
            if not first.tokens:
                self.states[first.state_to] = self._initial(first)
            initial = [self._initial(each) for each in extensions]
            for each, state in zip(extensions, initial, strict=True):
                slots = (slots_of(table, each.end).tolist() for table in each.tables)
                self.compute(sequences[id(each.pages)][: each.end], each.start, *slots)
                for length, token in enumerate(each.tokens, each.start + 1):
                    state = self.states[each.state_to] = hash((state, token))
                    if length in each.snapshots:
                        self.states[each.snapshots[length]] = state

    def decode(self, request, row, tokens):
        """Compute the inputs from which the row samples `tokens`. Return the written pages."""
        known = [*request.prompt, *row.sample.token_ids]
        if self.has_states:
            assert self.states[row.state_slot] == self.hashes(known[:-1])[-1]
            self.states[row.state_slot] = self.hashes(known + tokens[:-1])[-1]
        return self.compute(known + tokens[:-1], len(known) - 1, *slots_of_row(request, row))

    def _initial(self, extension):
        return self.states.get(extension.state_from) if extension.start else self.hashes([])[0]


def slots_of_row(request, row):
    tables = [(request.pages, row.pages), (request.window_pages, row.window_pages)]
    trunk = request.trunk_length
    return [[*slots_of(a, trunk).tolist(), *slots_of(b, None).tolist()] for a, b in tables]


def assert_no_twin_is_lost(scheduler):
    pool, running = scheduler.windows, scheduler.running
    owners = [*running, *(row for request in running for row in request.rows)]
    pairs = [pair for o in owners for pair in zip(o.pages, o.window_pages, strict=True) if pair[1]]
    assert +pool.users == Counter(page for page, _ in pairs)
    assert all(pool.twins[page] == twin for page, twin in pairs)
    assert pool.twins.keys() - dict(pairs).keys() == pool.unused.keys()
    assert sorted([*pool.twins.values(), *pool.free]) == [*range(1, pool.capacity + 1)]


def new_request(prompt):
    done = SimpleNamespace(cancelled=False)
    done.done = lambda: done.cancelled
    return Request(prompt, [Row(Sample(0))], SamplingParams(MAX_TOKENS, stop=(str(STOP),)), done)


def assert_nothing_is_lost(scheduler):
    cache, rows = scheduler.page_cache, [request.rows[0] for request in scheduler.running]
    held = Counter(page for owner in (*scheduler.running, *rows) for page in owner.pages)
    assert +cache.users == held
    assert sorted([*held, *cache.unused, *scheduler.free]) == [*range(1, scheduler.capacity + 1)]
    assert cache.nodes.keys() - held.keys() == cache.unused.keys()
    slots = [row.state_slot for row in rows if row.state_slot] + scheduler.free_states
    slots += [snapshot.slot for snapshot in scheduler.snapshot_cache.snapshots.values()]
    assert sorted(slots) == [*range(1, scheduler.max_rows * STATES_PER_ROW + 1)]
    if scheduler.windows:
        assert_no_twin_is_lost(scheduler)


@pytest.mark.parametrize("layers", ["attention", "recurrent", "sliding"])
@given(st.integers(0, 2**32), st.integers(6, 24), st.integers(1, 6))
def test_rows_read_their_own_sequences_and_no_page_is_lost(layers, seed, pages, max_rows):
    rng, has_states = random.Random(seed), layers == "recurrent"
    window = rng.choice([1, 10, 64, 100]) if layers == "sliding" else 0
    pool = WindowPool(rng.randint(6, 12), window) if window else None
    scheduler, device = (
        PrefixScheduler(pages, max_rows, pool, has_states),
        Device(has_states, window),
    )
    histories, samples = [[0]], {}
    steps, pass_tokens = rng.choice([5, 40]), rng.choice([30, 500])

    def arrive():
        history = rng.choice(histories[-6:])
        kept = rng.choice([len(history), len(history), rng.randint(1, len(history))])
        added = rng.choices([0, 0, 0, 1], k=rng.choice([0, 1, 20, 63, 64, 130]))
        prompt = (history[:kept] + added)[: rng.choice([72, 129, 280, 280])]
        for _ in range(rng.choice([1, 1, 3])):
            scheduler.waiting.append(request := new_request(prompt))
            samples[request] = request.rows[0].sample

    for round_number in range(1000):
        if round_number < 25 and rng.random() < 0.7:
            arrive()
        if round_number >= 25 and not (scheduler.waiting or scheduler.running):
            break
        if rng.random() < 0.04:
            scheduler.forget()
            device.version += 1
        device.prefill(scheduler.schedule(steps), pass_tokens)
        assert scheduler.running or not scheduler.waiting
        assert_nothing_is_lost(scheduler)
        for request in scheduler.running:
            (row,) = request.rows
            count = min(steps, request.remaining(row))
            drawn = rng.choices([0, 1, EOS, STOP], [80, 10, 1, 1], k=count)
            drawn = drawn[: drawn.index(EOS) + 1] if EOS in drawn else drawn
            written = device.decode(request, row, drawn)
            assert all(scheduler.page_cache.users[page] == 1 for page in written)
            request.record(row, drawn, [0.0] * len(drawn), 0, ENDINGS)
            request.done.cancelled = rng.random() < 0.02
        histories += [[*ended.prompt, *samples[ended].token_ids] for ended in scheduler.retire()]
        assert_nothing_is_lost(scheduler)
    assert len(histories) == len(samples) + 1
    assert scheduler.spare_pages == pages


def take_turn(scheduler, history):
    """Return how many tokens the turn has prefilled, and add its reply to `history`."""
    scheduler.waiting.append(request := new_request(history[:]))
    scheduler.schedule(4)
    request.record(request.rows[0], [0, 0, EOS], [0.0] * 3, 0, ENDINGS)
    scheduler.retire()
    history += [0, 0, EOS]
    return len(request.extension.tokens)


def test_the_least_recently_used_episode_is_evicted_from_its_end():
    scheduler = PrefixScheduler(pages=7, max_rows=1)
    old, recent, new = ([number] * 150 for number in range(3))
    assert [take_turn(scheduler, each) for each in (recent, old, recent, new)] == [149, 149, 0, 149]
    assert take_turn(scheduler, recent) == 0
    assert take_turn(scheduler, old) == 152 - PAGE


def test_a_quick_episode_leaves_a_slow_one_its_state():
    scheduler = PrefixScheduler(pages=99, max_rows=2, has_states=True)
    slow, quick = [0] * 30, [1] * 30
    take_turn(scheduler, slow)
    for _ in range(20):
        quick += [1] * 20
        take_turn(scheduler, quick)
    assert take_turn(scheduler, slow) == 0


def test_a_generation_prompt_of_any_length_may_be_dropped_at_a_linear_cost():
    scheduler, history = PrefixScheduler(pages=99, max_rows=2, has_states=True), [0] * 30
    for _ in range(10):
        history += [1] * 40
        prefilled = take_turn(scheduler, history + [2] * 20)
    assert prefilled == 2 * 40 + 19
