"""The prefix cache's bookkeeping, against a device that stores which sequence each slot holds."""

import random
from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rollwise.engines.embedded.cache import slots_of
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.extensions import passes
from rollwise.engines.embedded.prefix_scheduler import STATES_PER_ROW, PrefixScheduler
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import PAGE
from rollwise.records import Sample, SamplingParams

EOS, STOP = 8, 9
ENDINGS = Endings({EOS}, SimpleNamespace(decode=lambda ids, **_: "".join(map(str, ids))))
MAX_TOKENS = 80


class Device:
    """A slot or a state holds a hash of the weights' version and of all tokens up to its own."""

    def __init__(self, has_states):
        self.slots, self.states, self.version, self.has_states = {}, {}, 0, has_states

    def hashes(self, tokens):
        found = [hash((self.version,))]
        for token in tokens:
            found.append(hash((found[-1], token)))
        return found

    def prefill(self, requests, max_tokens):
        for extensions in passes([request.extension for request in requests], max_tokens):
            assert sum(len(each.tokens) for each in extensions) <= max_tokens
            assert not any(each.page_to_copy for each in extensions[1:])
            first = extensions[0]
            if first.page_to_copy:
                target = first.pages[first.start // PAGE]
                for offset in range(PAGE):
                    value = self.slots.get(first.page_to_copy * PAGE + offset)
                    self.slots[target * PAGE + offset] = value
            if not first.tokens:
                self.states[first.state_to] = self._initial(first)
            initial = [self._initial(each) for each in extensions]
            for each, state in zip(extensions, initial, strict=True):
                slots = slots_of(each.pages, each.end).tolist()
                value = self.slots[slots[each.start - 1]] if each.start else self.hashes([])[0]
                for length, token in enumerate(each.tokens, each.start + 1):
                    value = self.slots[slots[length - 1]] = hash((value, token))
                    state = self.states[each.state_to] = hash((state, token))
                    if length in each.snapshots:
                        self.states[each.snapshots[length]] = state

    def decode(self, request, tokens, users):
        """Check what the row reads, and write the inputs from which it samples `tokens`."""
        (row,) = request.rows
        known = [*request.prompt, *row.sample.token_ids]
        expected = self.hashes(known + tokens[:-1])[1:]
        slots = slots_of(request.pages + row.pages, len(expected)).tolist()
        cached = len(known) - 1
        assert [self.slots[slot] for slot in slots[:cached]] == expected[:cached]
        if self.has_states:
            assert self.states[row.state_slot] == self.hashes(known[:-1])[-1]
            self.states[row.state_slot] = expected[-1]
        for slot, value in zip(slots[cached:], expected[cached:], strict=True):
            assert users[slot // PAGE] == 1
            self.slots[slot] = value

    def _initial(self, extension):
        return self.states.get(extension.state_from) if extension.start else self.hashes([])[0]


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


@given(st.integers(0, 2**32), st.integers(6, 24), st.integers(1, 6), st.booleans())
def test_rows_read_their_own_sequences_and_no_page_is_lost(seed, pages, max_rows, has_states):
    rng = random.Random(seed)
    scheduler, device = PrefixScheduler(pages, max_rows, has_states), Device(has_states)
    histories, samples = [[0]], {}
    steps, pass_tokens = rng.choice([5, 40]), rng.choice([30, 500])

    def arrive():
        history = rng.choice(histories[-6:])
        kept = rng.choice([len(history), len(history), rng.randint(1, len(history))])
        added = rng.choices([0, 0, 0, 1], k=rng.choice([0, 1, 20, 63, 64, 130]))
        prompt = (history[:kept] + added)[: rng.choice([129, 280, 280])]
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
            device.decode(request, drawn, scheduler.page_cache.users)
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
