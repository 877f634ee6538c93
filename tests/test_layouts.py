"""All that belongs to a prompt reaches the model, and nothing else does."""

import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import tiny
from rollwise import RollwiseError
from rollwise.config import DataConfig
from rollwise.data import prompts as prompts_module
from rollwise.data import sources
from rollwise.data.chat import Chat
from rollwise.data.columns import structured
from rollwise.data.prompts import PromptSet
from rollwise.data.rows import Row
from rollwise.data.store import Rows
from rollwise.session.setup import Setup
from rollwise.utils.log import log
from test_episodes import byte_tokenizer

TEMPLATE = (
    "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}>{{ opening }}{% endif %}"
)
TOKENIZER = byte_tokenizer(TEMPLATE)
TOOL = {"type": "function", "function": {"name": "tide", "description": "Tides."}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "A"}'}}
CHOSEN = "[user]Q\n\nA. tin\nB. argon>"


def said(role, text):
    return {"role": role, "content": text}


ASKED = [said("user", "Q")]
CALLED = [*ASKED, {"role": "assistant", "tool_calls": [CALL]}, said("tool", "4")]
AFTER_CALL = '[user]Q[assistant]{"port": "A"}[tool]4>'


def read(source, **settings):
    config = DataConfig(train=source, **settings)
    return Rows(config.train, config)


def prompts(source, tokenizer=TOKENIZER, limit=1024, tools=(), **settings):
    chat = Chat(tokenizer, DataConfig(**settings), tools)
    return PromptSet(read(source, **settings), chat, limit, limit, 999)


def shown(record, **settings):
    (prompt,) = prompts([record], **settings)
    return prompt.text, prompt.columns.get("answer")


# Each has a record, the prompt that the model sees, and the reference.
LAYOUTS = {
    "alpaca": ({"Instruction": "Add", "INPUT": "2, 3", "output": "5"}, "[user]Add\n\n2, 3>", "5"),
    "alpaca, no input": ({"instruction": "Q", "input": "", "output": "5"}, "[user]Q>", "5"),
    "history": (
        {"instruction": "Q", "system": "S", "history": [["a", "b"]]},
        "[system]S[user]a[assistant]b[user]Q>",
        None,
    ),
    "dolly": ({"instruction": "Q", "context": "C", "response": "R"}, "[user]C\n\nQ>", None),
    "squad": (
        {"context": "C", "question": "Q", "answers": {"text": ["x", "y"], "answer_start": [0, 4]}},
        "[user]C\n\nQ>",
        ["x", "y"],
    ),
    "boolq": ({"question": "Q", "passage": "P", "answer": "true"}, "[user]P\n\nQ>", "true"),
    "mmlu": ({"question": "Q", "choices": ["tin", "argon"], "answer": 1}, CHOSEN, "B"),
    "mmlu as a table": ({"question": "Q", "A": "tin", "B": "argon", "answer": "B"}, CHOSEN, "B"),
    "mmlu-pro": (
        {"question": "Q", "options": ["tin", "argon"], "answer": "A", "cot_content": "It is A."},
        CHOSEN,
        "A",
    ),
    "medqa": ({"question": "Q", "options": {"A": "tin", "B": "argon"}}, CHOSEN, None),
    "arc": (
        {"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
        "[user]Q\n\n1. x\n2. y>",
        "1",
    ),
    "labelled": ({"question": "Q", "options": ["A)1", "B)2"]}, "[user]Q\n\nA)1\nB)2>", None),
    "choices in the question's words": (
        {"question": "2 or 3?", "choices": ["2", "3"], "answer": 0},
        "[user]2 or 3?\n\nA. 2\nB. 3>",
        "A",
    ),
    "operands": ({"question": "Q", "a": "2", "b": "3", "answer": "5"}, "[user]Q>", "5"),
    "orca": ({"System_Prompt": "S", "question": "Q", "response": "R"}, "[system]S[user]Q>", None),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "4"},
                {"from": "human", "value": "So?"},
                {"from": "gpt", "value": "R"},
            ],
            "tools": json.dumps([TOOL["function"]]),
        },
        f"[tool tide]{AFTER_CALL[:-1]}[user]So?>",
        "R",
    ),
    "ends in a tool result": (
        {"prompt": CALLED, "tools": [TOOL]},
        f"[tool tide]{AFTER_CALL}",
        None,
    ),
    "trl": ({"prompt": ASKED, "chat_template_kwargs": {"opening": "!"}}, "[user]Q>!", None),
    "verl": ({"prompt": ASKED, "reward_model": {"ground_truth": "7"}}, "[user]Q>", "7"),
    "empty columns": ({"prompt": "Q", "tools": [], "images": [], "system": ""}, "[user]Q>", None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_same_prompt_in_every_format(tmp_path, layout):
    record, text, answer = LAYOUTS[layout]
    jsonl, table, sheet = (tmp_path / f"a.{ending}" for ending in ("jsonl", "parquet", "csv"))
    tiny.write_rows(jsonl, [record])
    parquet.write_table(pa.Table.from_pylist([record]), table)
    frame = pd.read_parquet(table)
    frame.to_csv(sheet, encoding="utf-8-sig", lineterminator="\r\n")  # with the index column
    for source in (jsonl, table, sheet, frame.to_dict("records")):
        (prompt,) = prompts(source)
        assert (prompt.text, prompt.columns.get("answer")) == (text, answer), source
        assert TOKENIZER.decode(prompt.token_ids) == text
        assert read(source).fingerprint == read(jsonl).fingerprint


@pytest.mark.parametrize(
    ("record", "column", "text"),
    [
        ({"prompt": ASKED, "context": "C"}, "context", "[user]C\n\nQ>"),
        ({"prompt": "C Q", "Context": "C"}, "Context", "[user]C\n\nC Q>"),
        ({"prompt": "Q", "context": {"a": 1}}, "context", '[user]{"a": 1}\n\nQ>'),
        ({"prompt": "(A) x", "choices": ["x"]}, "choices", "[user](A) x\n\nA. x>"),
        ({"question": "Q", "instruction": "I"}, "instruction", "[user]I\n\nQ>"),
        ({"question": "Q", "input": "I"}, "input", "[user]Q\n\nI>"),
        ({"prompt": "<|start|>Q", "system": "S"}, "system", "S\n\n<|start|>Q"),
        (
            {"prompt": [said("system", "T"), *ASKED], "system": "S"},
            "system",
            "[system]S\n\nT[user]Q>",
        ),
    ],
)
def test_an_ambiguous_column_stops_the_run_until_the_setting_decides(record, column, text):
    with pytest.raises(RollwiseError, match=rf"row 1: the column '{column}'.*data\.shown_columns"):
        shown(record)
    assert shown(record, shown_columns=column.upper())[0] == text
    without = {name: value for name, value in record.items() if name != column}
    assert shown(record, shown_columns=[]) == shown(without)


def test_a_column_and_a_setting_for_the_same_thing_are_ambiguous():
    record = {"prompt": "Q", "system": "S"}
    with pytest.raises(RollwiseError, match=r"'system' and data\.system both"):
        shown(record, system="T")
    assert shown(record, system="T", shown_columns="system")[0] == "[system]S[user]Q>"
    assert shown(record, system="T", shown_columns=[])[0] == "[system]T[user]Q>"
    with pytest.raises(RollwiseError, match="both give tools"):
        shown({"prompt": "Q", "tools": [TOOL]}, tools=[TOOL])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": {"bytes": b"x"}}, "not supported yet"),
        ({"Audio": "a.wav"}, "not supported yet"),
        ({"tools": ["tide"]}, "JSON schemas"),
        ({"choices": [{"message": said("assistant", "R")}]}, "neither a list"),
        ({"option1": "x", "option2": "y", "label": 0}, "may be one of the question's choices"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "a row cannot set"),
        ({"choices": ["3", "5"], "answer": 5}, r"data\.numeric_answers"),
    ],
)
def test_a_column_that_cannot_be_shown_is_refused(columns, message):
    with pytest.raises(RollwiseError, match=message):
        shown({"prompt": "Q"} | columns)
    assert shown({"prompt": "Q"} | columns, shown_columns=[])[0] == "[user]Q>"


def test_a_named_answer_stays_out_of_the_prompt():
    assert shown({"prompt": "Q", "context": "C"}, answer_column="context") == ("[user]Q>", "C")
    record = {"instruction": "Q", "input": "I", "notes": "N"}
    assert shown(record, prompt_column="instruction")[0] == "[user]Q\n\nI>"
    assert shown(record, shown_columns="notes")[0] == "[user]N\n\nQ>"


@pytest.mark.parametrize(("meaning", "answer"), [("from_0", "B"), ("from_1", "A"), ("text", 1)])
def test_what_a_numeric_answer_means_can_be_set(meaning, answer):
    record = {"question": "Q", "choices": ["2", "1"], "answer": 1}
    assert shown(record, numeric_answers=meaning)[1] == answer


def test_nan_is_a_missing_value():
    for nan in (float("nan"), np.float32("nan")):
        record = {"instruction": "Q", "input": nan, "system": nan, "answer": nan}
        assert shown(record) == ("[user]Q>", None)
        assert shown(record | {"solution": "7"})[1] == "7"
        with pytest.raises(RollwiseError, match=r"no value in data\.answer_column"):
            shown(record, answer_column="answer")


def test_a_closing_reply_is_continued_when_asked():
    record = {"prompt": [*ASKED, said("assistant", "So")]}
    assert shown(record) == ("[user]Q>", "So")
    asked = {"template_args": {"continue_final_message": True}}
    assert shown(record, **asked) == ("[user]Q[assistant]So", None)
    assert shown({"prompt": "Q"}, **asked)[0] == "[user]Q>"


def test_tools_and_system_reach_a_model_without_a_template():
    text, _ = shown({"prompt": "Q", "system": "S", "tools": [TOOL]}, tokenizer=byte_tokenizer(None))
    assert text.startswith('S\n\nYou can call these functions:\n{"name": "tide"')


def test_later_turns_get_the_rows_template_variables():
    chat, columns = Chat(TOKENIZER, DataConfig()), {"chat_template_kwargs": {"opening": "!"}}
    frame = chat.frame(Row("a row", "Q", columns))
    assert TOKENIZER.decode(chat.following([], ASKED, frame, -1, ())) == "[user]Q>!"


def test_the_fingerprint_covers_all_that_is_shown():
    other_call = [*ASKED, {"role": "assistant", "tool_calls": [{"name": "f"}]}, CALLED[-1]]
    records = [{"prompt": "Q"}, {"prompt": CALLED}, {"prompt": other_call}]
    for column, values in {
        "system": "ST",
        "context": "CD",
        "choices": (["x"], ["y"]),
        "tools": ([TOOL], [{"name": "f"}]),
        "chat_template_kwargs": ({"a": 1}, {"a": 2}),
    }.items():
        records += [{"prompt": "Q", column: value} for value in values]
    assert len({read([record]).fingerprint for record in records}) == len(records)


PARTS = st.dictionaries(st.sampled_from(["system", "context"]), st.text("aé語", max_size=30))


@given(st.lists(st.tuples(PARTS, st.booleans()), max_size=8), st.integers(10, 90))
def test_the_length_bound_covers_all_that_is_shown(extras, limit):
    records = [{"prompt": "Q"}]
    records += [{"prompt": "Q", "tools": [TOOL] * 3 * many} | parts for parts, many in extras]
    every = Chat(TOKENIZER, DataConfig()).prompts(list(read(records)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompts_module, "ALWAYS_MEASURED", 0)
        kept = [prompt.token_ids for prompt in prompts(records, limit=limit)]
    assert kept == [ids for ids in every if len(ids) <= limit]


@given(st.lists(st.text("a'\"\\ \n,[]()é", max_size=8), max_size=30))
def test_a_list_that_numpy_printed_is_read_back(texts):
    array = np.array(texts, dtype=object)
    assert structured(str(array)) == texts
    assert structured(str({"text": array})) == {"text": texts}


def test_arrow_gives_the_rows_of_the_jsonl_file(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    records = [
        {"prompt": CALLED, "answer": 5, "info": {"a": 1}, "day": "2024-05-01"},
        {"prompt": ASKED, "answer": "red", "info": {"b": "x"}, "day": "2024-05-02"},
    ]
    (tmp_path / "set").mkdir()
    expected = read(tiny.write_rows(tmp_path / "set/train.jsonl", records))
    loaded = datasets.load_dataset(str(tmp_path / "set"), split="train")
    loaded.to_parquet(tmp_path / "a.parquet")
    loaded.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=loaded.take(1), test=loaded).save_to_disk(tmp_path / "two")
    folders = (f"hf:{tmp_path}/set", f"hf:{tmp_path}/one", f"hf:{tmp_path}/two:test")
    for source in (loaded, tmp_path / "a.parquet", tmp_path / "one", *folders):
        assert [row.columns for row in read(source)] == records
        assert read(source).fingerprint == expected.fingerprint
    for source in (tmp_path / "two", f"hf:{tmp_path}/one:test"):
        with pytest.raises(RollwiseError, match="name one of its splits"):
            read(source)


def test_arrow_adds_no_keys_to_an_object(tmp_path):
    infos = [{"a": 1, "never": None}, {"b": [{"c": 2}, {"d": 3}], "never": None}]
    maps = pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64()))
    parquet.write_table(
        pa.table({"prompt": ["Q"] * 2, "x": infos, "y": maps}), tmp_path / "a.parquet"
    )
    columns = [(row.columns["x"], row.columns["y"]) for row in read(tmp_path / "a.parquet")]
    assert columns == [(infos[0], {"k": 1}), (infos[1], {})]


def test_a_row_past_the_limits_is_refused_before_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(sources, "JSON_CHUNK", 100)
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "x" * 900}] * 3))
    assert len(read(tmp_path / "a.json")) == 3
    (tmp_path / "a.json").write_text('[{"prompt": "a"}, {"prompt": "' + "x" * 5000)
    with pytest.raises(RollwiseError, match="row 2: over 1,000 characters"):
        read(tmp_path / "a.json")


def test_the_reader_refuses_wide_and_deep_rows(tmp_path):
    (tmp_path / "a.csv").write_text((",".join(map(str, range(60_000))) + "\n") * 2)
    with pytest.raises(RollwiseError, match="line 2: over 10,000 columns"):
        list(sources.read_records(str(tmp_path / "a.csv")))
    (tmp_path / "a.jsonl").write_text(f'{{"x": {"[" * 500}{"]" * 500}}}')
    with pytest.raises(RollwiseError, match="line 1: nested more than 64"):
        list(sources.read_records(str(tmp_path / "a.jsonl")))


def test_a_huge_prompt_is_dropped_without_being_encoded(monkeypatch):
    sizes, encode = [], Chat._encode

    def spy(self, texts):
        sizes.extend(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(Chat, "_encode", spy)
    huge = "x" * 10**6
    assert (
        prompts([{"prompt": "Q"}, {"prompt": huge}, {"prompt": "Q", "system": huge}]).dropped == 2
    )
    assert max(sizes) < 20_000
    # A long text of few tokens is kept.
    assert prompts([{"prompt": "w10" + " " * 10**5 + "w11"}], tiny.tokenizer()).dropped == 0


def notices(tiny_model, settings):
    lines, base = [], {"model": tiny_model, "reward": "tiny:low_words", "grading.workers": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "info", lines.append)
        with Setup(tiny.config(base | settings)):
            pass
    return lines


def test_the_start_shows_the_first_prompt_and_what_was_taken_out(tiny_model):
    rows = [{"messages": [said("user", "w10\nw11"), said("assistant", "w50")]}, {"prompt": "w12"}]
    taken, first = notices(tiny_model, {"data.train": rows})
    assert "assistant reply out of 1 of the 2 prompts" in taken
    assert first.endswith("(5 tokens):\n  | <user> w10\n  | w11 <end> <assistant>")
    (long,) = notices(tiny_model, {"data.train": [{"prompt": "w10 " * 900}]})
    assert len(long) < 1400
    assert long.endswith("w10  <end> <assistant>")
    with pytest.raises(RollwiseError, match="names 'contxt', which no row has"):
        notices(tiny_model, {"data.train": rows, "data.shown_columns": "contxt"})


def test_a_run_of_format_1_keeps_its_prompts_and_their_fingerprint():
    records = [
        {"question": "Q", "system": "S", "context": "C", "choices": ["x"], "answer": 3},
        {"prompt": CALLED, "tools": [TOOL], "image": "a.png"},
        {"Instruction": "I", "Input": "J", "answer": float("nan")},
        {"prompt": [*CALLED, *ASKED], "chat_template_kwargs": {"opening": "!"}},
    ]
    assert [prompt.text for prompt in prompts(records, legacy_prompts=True)] == [
        "[user]Q>",
        "[user]Q>",
        "[user]J>",
        r'[user]Q[assistant]"{\"port\": \"A\"}"[tool]4[user]Q>',
    ]
    assert read(records, legacy_prompts=True).fingerprint.startswith(
        "3c4a8a9e3d5c5795"
    )  # as stored
