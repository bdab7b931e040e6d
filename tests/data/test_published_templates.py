"""The chat templates that TRL ships, and any in the folder that FLEETX_TEST_TEMPLATES names.

Each answer must be learnt after transformers' generation prompt, whole, and up to an end token.
"""

import json
import os
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import transformers

from fleetx import InputError
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.template_source import with_named_template
from tests.chats import assistant, examples, user

FOLDERS = [Path(find_spec("trl").origin).parent / "chat_templates"]
FOLDERS += [Path(name) for name in [os.environ.get("FLEETX_TEST_TEMPLATES")] if name]
QUICK = {"deepseek_r1_distill", "glm4moe", "gptoss", "llama3_1", "mistral_medium_3_5", "qwen3"}
TEMPLATES = [
    pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)
    for folder in FOLDERS
    for path in sorted(folder.glob("*.jinja"))
    # After a tool's result, its finished chats open a turn that its own prompts lack.
    if not path.stem.startswith("diffusion_gemma")
]

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name"}}}
TOOL = {
    "name": "tide",
    "description": "Tells the tide",
    "parameters": PORT | {"required": ["port"]},
}
TOOLS = [{"type": "function", "function": TOOL}]
SYSTEM = {"role": "system", "content": "Mind the gap."}


def exchange(n, **more):
    return [user(f"Query {n}?"), assistant(f"Reply {n}.", **more)]


def with_a_call(n, **more):
    function = {"name": "tide", "arguments": {"port": f"Oban{n}"}}
    call = {"type": "function", "id": f"call0000{n}", "function": function}
    result = {"role": "tool", "name": "tide", "tool_call_id": call["id"], "content": f"High {n}"}
    question, answer = exchange(n, **more)
    return [question, assistant("", tool_calls=[call], **more), result, answer]


CHATS = {
    "plain": {"messages": exchange(1)},
    "system": {"messages": [SYSTEM, *exchange(1)]},
    "turns": {"messages": [x for n in range(6) for x in exchange(n)]},
    "tools": {"messages": [x for n in range(3) for x in with_a_call(n)], "tools": TOOLS},
    "reasoning": {"messages": exchange(1, reasoning_content="Ponder.")},
    "reasoning_and_tools": {
        "messages": [x for n in range(3) for x in with_a_call(n, thinking="Ponder.")],
        "tools": TOOLS,
    },
    "inline": {"messages": [user("Query?"), assistant("<think>\nPonder.\n</think>\n\nReply.")]},
}


def words_of(message):
    """What must be found of it, reasoning aside."""
    ports = [call["function"]["arguments"]["port"] for call in message.get("tool_calls", [])]
    return [*ports, message["content"].rpartition("</think>")[2].strip()]


def forms_of(messages):
    """As they are, and as some templates want them."""
    yield messages
    for field in ("reasoning_content", "reasoning"):
        yield [{field if key == "thinking" else key: x[key] for key in x} for x in messages]
    yield [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
    as_text = json.loads(json.dumps(messages))
    for call in (call for message in as_text for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    yield as_text


class Peer:
    def __init__(self, tokenizer):
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend,
            chat_template=tokenizer.chat_template,
            **tokenizer.named_tokens(),
        )

    def texts(self, messages, **more):
        """One for each form of the messages that the template takes."""
        for form in forms_of(messages):
            try:
                yield self.tokenizer.apply_chat_template(form, tokenize=False, **more)
            except Exception:  # a template can raise anything
                continue

    def renders_whole(self, messages, tools=None):
        words = [word for message in messages for word in words_of(message)]
        words += [TOOL["description"]] if tools else []
        return any(all(x in text for x in words) for text in self.texts(messages, tools=tools))

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


def answers_in(found):
    """The ids before each run of targets, and the run."""
    for example in found:
        ids = [*example.tokens.tolist(), int(example.targets[-1])]
        for run in np.split(example.scored + 1, np.flatnonzero(np.diff(example.scored) > 1) + 1):
            yield ids[: run[0]], ids[run[0] : run[-1] + 1]


def check(template, peer, row, logged):
    messages, tools = row["messages"], row.get("tools")
    logged.clear()
    answers = list(answers_in(examples([row], template)))
    _, is_switched, rest = logged.text.partition("they are rendered with ")
    name, _, value = rest.partition(";")[0].partition(": ")
    more = {"tools": tools} | ({name: json.loads(value)} if is_switched else {})
    turns = [number for number, x in enumerate(messages) if x["role"] == "assistant"]
    for number, (prompt, said) in zip(turns, answers, strict=True):
        prompts = peer.texts(messages[:number], add_generation_prompt=True, **more)
        assert prompt in map(peer.ids, prompts)
        text = peer.tokenizer.decode(said)
        assert all(word in text for word in words_of(messages[number]))
        assert said[-1] in template.carried().end_ids
        if "Ponder." in str(messages[number]):
            assert "Ponder." in text or "not used: a message's" in logged.text
        else:  # if the finished chat goes on from the prompt, those are the ids
            whole = peer.ids(next(peer.texts(messages[: number + 1], **more)))
            if whole[: len(prompt)] == prompt and len(whole) >= len(prompt + said):
                assert whole[: len(prompt + said)] == prompt + said


@pytest.mark.parametrize("path", TEMPLATES)
def test_each_answer_is_learnt_as_it_would_be_generated(path, logged, record_property):
    tokenizer = with_named_template(ByteTokenizer(), str(path))
    template, peer = ChatTemplate(tokenizer, date.today()), Peer(tokenizer)
    for name, row in CHATS.items():
        try:
            check(template, peer, row, logged)
        except InputError as error:
            record_property(name, str(error))  # for --junitxml
            has_no_end = "has no end token" in str(error) and "<" not in template.after_an_answer
            assert has_no_end or not peer.renders_whole(**row), f"{name}: {error}"
