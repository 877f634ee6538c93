import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from rollwise import RollwiseError
from rollwise.config import DataConfig
from rollwise.data import sources
from rollwise.data.chat import Chat
from rollwise.data.order import prompt_index, sample_seeds
from rollwise.data.prompts import PromptSet
from rollwise.data.store import Rows

USER = {"role": "user", "content": "w10"}


def read_rows(*paths, **settings):
    config = DataConfig(train=paths, **settings)
    return Rows(config.train, config)


def prompt_set(rows, tokenizer=None, limit=1024, vocabulary=tiny.VOCABULARY, **settings):
    chat = Chat(tokenizer or tiny.tokenizer(), DataConfig(**settings))
    return PromptSet(rows, chat, limit, limit, vocabulary)


@pytest.fixture
def render(tmp_path):
    def tokens_of(row, tokenizer=None, **settings):
        tokenizer, path = tokenizer or tiny.tokenizer(), tiny.write_rows(tmp_path / "x", [row])
        (prompt,) = prompt_set(read_rows(path), tokenizer, **settings)
        return " ".join(tokenizer.convert_ids_to_tokens(prompt.token_ids))

    return tokens_of


@pytest.mark.parametrize(
    "row", [{"prompt": "w10"}, {"Question": "w10"}, {"problem": "w10"}, {"messages": [USER]}]
)
def test_text_and_messages_go_through_the_template(render, row):
    assert render(row) == "<user> w10 <end> <assistant>"


def test_system_prompt_and_template_arguments(render):
    rendered = render({"prompt": "w10"}, system="w11", template_args={"think": True})
    assert rendered == "<system> w11 <end> <user> w10 <end> <assistant> w9"
    own = {"prompt": [{"role": "system", "content": "w12"}, USER]}
    assert render(own, system="w11").startswith("<system> w12 <end> <user>")


def test_text_stays_raw_when_asked_or_already_formatted(render):
    assert render({"prompt": "w10"}, chat=False) == "w10"
    assert render({"prompt": "w10"}, tiny.tokenizer(template=None), system="w11") == "w11 w10"
    assert render({"prompt": "<user> w10 <assistant>"}) == "<user> w10 <assistant>"


@pytest.mark.parametrize("template", [None, tiny.TEMPLATE, "<bos> " + tiny.TEMPLATE])
def test_exactly_one_bos(render, template):
    tokens = render({"prompt": "w10"}, tiny.tokenizer(adds_bos=True, template=template))
    assert tokens.startswith("<bos>")
    assert tokens.count("<bos>") == 1


def test_a_reference_turn_becomes_the_answer_and_stays_out_of_the_prompt(tmp_path, render):
    row = {"messages": [USER, {"Role": " Assistant", "content": "w50"}]}
    assert "w50" not in render(row)
    assert read_rows(tiny.write_rows(tmp_path / "y", [row]))[0].columns["answer"] == "w50"


def test_long_prompts_are_dropped_and_counted(tmp_path):
    rows = read_rows(tiny.write_rows(tmp_path / "x", [{"prompt": "w10 " * n} for n in (2, 9, 3)]))
    prompts = prompt_set(rows, limit=6)
    assert (len(prompts), prompts.dropped, prompts.longest) == (2, 1, 6)
    with pytest.raises(RollwiseError, match="line 1: the prompt has the token id 10"):
        prompt_set(rows, vocabulary=10)
    with pytest.raises(RollwiseError, match="max_prompt_tokens"):
        prompt_set(rows, limit=2)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_people_save_them(tmp_path, newline, encoding):
    texts = ["é\u2028x", "b"]
    lines = [json.dumps({"PROMPT": text, "Answer": 0}, ensure_ascii=False) for text in texts]
    (tmp_path / "x").write_bytes(newline.join(lines).encode(encoding))
    rows = read_rows(tmp_path / "x")
    assert [(row.content, row.columns["answer"]) for row in rows] == [(t, 0) for t in texts]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{broken", "line 2: expected one JSON object"),
        (b"[1]", "line 2: expected one JSON object"),
        (b"[" * 100_000, "line 2: expected one JSON object"),
        (b'{"text": "a"}', "line 2: no prompt.* the row has text"),
        (b'{"prompt": " "}', "line 2: the prompt is empty"),
        (b'{"prompt": 7}', "line 2: a prompt is text"),
        (b'{"prompt": [{"role": "user"}]}', "line 2: each message needs"),
        (b'{"prompt": [{"role": "gpt", "content": "a"}]}', "line 2: the role 'gpt' is none of"),
        (b'{"prompt": [{"role": "user", "content": ""}]}', "line 2: the prompt is empty"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b"x" * 200_001, "line 2: over 200,000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_row_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(sources, "MAX_ROW_CHARACTERS", 200_000)
    (tmp_path / "x").write_bytes(b'{"prompt": "a"}\n' + line)
    with pytest.raises(RollwiseError, match=message):
        read_rows(tmp_path / "x")


def test_what_the_template_cannot_take_is_named(render):
    with pytest.raises(RollwiseError, match=r"line 1.* no chat template"):
        render({"prompt": [USER]}, tiny.tokenizer(template=None))
    with pytest.raises(RollwiseError, match=r"line 1.* no users here"):
        render(
            {"prompt": [USER]}, tiny.tokenizer(template="{{ raise_exception('no users here') }}")
        )
    with pytest.raises(RollwiseError, match=r"line 1.* surrogate"):
        render({"prompt": "\ud83d"})


@given(st.integers(0, 2**40), st.integers(1, 50), st.integers(0, 3))
def test_each_epoch_visits_every_prompt_once(seed, count, epoch):
    places = range(epoch * count, (epoch + 1) * count)
    assert sorted(prompt_index(seed, place, count) for place in places) == list(range(count))


def test_seed_and_epoch_change_the_order():
    starts = ((0, 0), (0, 30), (1, 0))
    assert len({tuple(prompt_index(s, at + i, 30) for i in range(30)) for s, at in starts}) == 3


def test_no_two_samples_share_a_seed():
    seeds = [s for run in range(20) for place in range(100) for s in sample_seeds(run, place, 8)]
    assert len(set(seeds)) == len(seeds)
    assert max(seeds) < 2**63
