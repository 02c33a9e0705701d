"""Each scored turn follows the ids that transformers gives the model when it is to write that turn."""

import copy
import datetime
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tests.text.templates import CALL, CONVERSATIONS, TOOLS, names, said, tokenizers_of, user
from utils.errors import UserError
from utils.prepare.row_forms import records_of
from utils.text.chat import encode_chat_prompt, exchanges_of, rows_of
from utils.text.tokenizer import Tokenizer

FAMILIES = [name for name in names() if not re.search(r"_v\d+$", name)]  # without the later revisions of each
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class FixedDay(datetime.datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


@pytest.fixture(autouse=True, scope="module")
def _one_date():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.utils.chat_template_utils, "datetime", FixedDay)
        yield


def rows(tokenizer, row):
    (record,) = records_of("row", copy.deepcopy(row), Path(), {})
    return rows_of(tokenizer, exchanges_of(tokenizer.template, record.prompt, record.sides[0], set()))


def turns_of(tokenizer, row):
    return [(one.ids[:start], one.ids[start:stop]) for one in rows(tokenizer, row) for start, stop in one.spans]


def spellings(messages):
    """The ways in which a caller may hand transformers the same messages. Each template takes only some."""
    yield messages
    yield [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    as_text = [CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}]
    for change in ({"content": None}, {"tool_calls": as_text}, {"content": None, "tool_calls": as_text}):
        yield [turn | change if "tool_calls" in turn else turn for turn in messages]
    yield [turn | {"thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn for turn in messages]


def their_contexts(theirs, messages, tools):
    for spelling in spellings(messages):
        try:
            yield theirs.apply_chat_template(spelling, tools=tools, add_generation_prompt=True)["input_ids"]
        except Exception:  # a template may raise anything
            continue


def check(name, row):
    ours, theirs = tokenizers_of(name)
    messages = row["messages"]
    replies = [i for i, turn in enumerate(messages) if turn["role"] == "assistant"]
    for i, (context, target) in zip(replies, turns_of(ours, row), strict=True):
        assert context in their_contexts(theirs, messages[:i], row.get("tools"))
        assert messages[i - 1]["content"] in ours.decode(context)
        assert [token in ours.ends for token in target].index(True) == len(target) - 1
        text = ours.decode(target)
        own = [*re.split("</?think>", messages[i]["content"]), messages[i].get("reasoning_content", "")]
        if "tool_calls" in messages[i]:
            own.append("left_deck")
            assert "oven_heat" in text  # some templates also address the turn to the tool
        assert all(text.count(part.strip()) == 1 for part in own if part.strip()), text
        assert not any(turn["content"] in text for turn in messages[:i] if turn["content"]), text
        assert text.count("</think>") <= 1 and not re.search(r"""None|["']type["']|\\"oven""", text), text


def outcome(name, row):
    """A refusal must have a cause that transformers shows too."""
    try:
        check(name, row)
    except UserError as error:
        ours, theirs = tokenizers_of(name)
        if "has a thought" in str(error):
            switched = row | {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
            assert "Rye is dense." in ours.decode(turns_of(ours, switched)[0][1])
            return "refused: thinking is off"
        texts = map(ours.decode, their_contexts(theirs, row["messages"][:-1], row.get("tools")))
        needed = ["left_deck", "230 degrees"] if "tools" in row else [row["messages"][0]["content"]]
        assert not any(all(part in text for part in needed) and "'type'" not in text for text in texts), error
        return "the template can't write it"
    return "right"


def test_the_templates_of_dozens_of_families():
    outcomes = [outcome(name, row) for name in FAMILIES for row in CONVERSATIONS.values()]
    assert len(FAMILIES) > 40
    assert outcomes.count("refused: thinking is off") <= outcomes.count("right") / 20
    assert outcomes.count("the template can't write it") < len(FAMILIES) / 2


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        # Two rows, since this tokenizer splits a prompt's last "\n\n" once a word follows it.
        ("llama3", "several turns", [["Fifty minutes.<|eot_id|>"], ["Forty will do.<|eot_id|>"]]),
        ("phi3", "several turns", [["Fifty minutes.<|end|>", "Forty will do.<|end|>"]]),  # and not the text's own end
        ("glm4_7", "several turns", [["</think>Fifty minutes.<|user|>"], ["</think>Forty will do.<|user|>"]]),
        (
            "qwen3",
            "a thought",
            [
                ["<think>\nRye is dense.\n</think>\n\nFifty minutes.<|im_end|>"],
                ["<think>\n\n</think>\n\nForty will do.<|im_end|>"],
            ],
        ),
        (
            "gptoss",
            "a tool call",
            [
                [
                    ' to=functions.oven_heat<|channel|>commentary json<|message|>{"oven": "left_deck"}<|call|>',
                    "<|channel|>final<|message|>Yes, load it.<|return|>",
                ]
            ],
        ),
    ],
)
def test_worked_targets(name, kind, expected):
    ours = tokenizers_of(name)[0]
    found = rows(ours, CONVERSATIONS[kind])
    assert [[ours.decode(row.ids[start:stop]) for start, stop in row.spans] for row in found] == expected


_PIECES = ["Fifty", "minutes", "rye", " ", "  ", "\n", "\n\n", ".", "7", "é", "'s", "assistant", "user", "<", "日"]
TEXTS = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join) | st.just("long " * 40)


@st.composite
def conversations(draw, with_more=True):
    """Turns may be empty, repeat each other, or start and end in white space."""
    messages = [{"role": "system", "content": draw(TEXTS)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 4))):
        messages.append(user(draw(TEXTS)))
        if with_more and draw(st.booleans()):
            messages += [said("", tool_calls=[CALL]), {"role": "tool", "content": draw(TEXTS)}]
        thought = {"reasoning_content": "so " + draw(TEXTS)} if with_more and draw(st.booleans()) else {}
        messages.append(said(draw(TEXTS), **thought, **draw(st.sampled_from([{}, {"weight": 0}, {"weight": 1}]))))
    messages[-1].pop("weight", None)
    return messages


def check_against_the_rule(ours, theirs, messages, tools=None):
    scored = [i for i, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    for i, (context, target) in zip(scored, turns_of(ours, {"messages": messages, "tools": tools}), strict=True):
        asked = theirs.apply_chat_template(messages[:i], tools=tools, add_generation_prompt=True)["input_ids"]
        assert context == asked and target[-1] in ours.ends
        yield i, context, target


@SEEDED
@given(st.sampled_from(["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano"]), conversations())
def test_generated_conversations_meet_the_rule(name, messages):
    ours, theirs = tokenizers_of(name)
    for i, context, target in check_against_the_rule(ours, theirs, messages, TOOLS):
        text, turn = ours.decode(target), messages[i]
        assert turn["content"].strip() in text and turn.get("reasoning_content", "").strip() in text
        whole = theirs.apply_chat_template(messages[: i + 1], tools=TOOLS, tokenize=False)
        if name == "qwen3":
            assert ours.decode(context + target) + "\n" == whole


def _sentencepiece(style, template):
    backend = tokenizers.Tokenizer(models.BPE())
    if style == "legacy":  # a mark after every special token
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style)
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>", "[GO]"], show_progress=False)
    backend.train_from_iterator([*_PIECES, " rye", "rye.", "long", "system:", "\n\n\n"], trainer)
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return Tokenizer(backend, options), transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


_EDGES = (
    "<s>{% for m in messages %}{{ m.content + ('</s>' if m.role == 'assistant' else '[GO]') }}{% endfor %}",
    "{% for m in messages %}{{ m.role + ':\n' + m.content + ('</s>' if m.role == 'assistant' else '\n') }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}",
)
SENTENCEPIECES = [_sentencepiece(style, template) for style in ("legacy", "first", "always") for template in _EDGES]


@SEEDED
@given(st.sampled_from(SENTENCEPIECES), conversations(with_more=False))
def test_no_word_start_mark_is_added_or_lost_at_a_turns_edge(pair, messages):
    ours, theirs = pair
    assert encode_chat_prompt(ours, messages[:-1]) == turns_of(ours, {"messages": messages})[-1][0]
    for i, context, target in check_against_the_rule(ours, theirs, messages):
        whole = theirs.apply_chat_template(messages[: i + 1])["input_ids"]
        if whole[: len(context)] == context:
            assert context + target == whole
        else:  # as one string, the reply's first character would merge with its prompt's last
            assert "".join(theirs.convert_ids_to_tokens(context + target)) == "".join(
                theirs.convert_ids_to_tokens(whole)
            )
