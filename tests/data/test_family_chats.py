"""Under each family's template, a model learns its answers and to stop, and shows only its words.

The templates are those that TRL ships, those of two hub models, and a stand-in for ERNIE's.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

import fleetx
from fleetx.data.finetuning.preferences import PreferenceEncoder
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.inference.completions import Completer, EncodedPrompt
from fleetx.inference.transcript import Transcript
from tests import tokenizer_kinds as kinds
from tests.chats import CHAT, assistant, examples, user
from tests.data.test_published_templates import answers_in
from tests.finetuning import write_lines
from tests.helpers import small_config, train
from tests.peers import random_model

TRL = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|<(?:start|end)_of_turn>|\[gMASK\]|<sop>"
)
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
ERNIE = (
    "{{ cls_token }}{% for m in messages %}{{ m.role | title }}: {{ m.content }}"
    "{{ sep_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant: ' if add_generation_prompt }}"
)
# The tokenizer's end of a text, and the token that ends an answer
FAMILIES = {
    "gptoss": ("<|return|>", "<|return|>"),
    "glm4moe": ("<|endoftext|>", "<|user|>"),
    "gemma3": ("</s>", "<end_of_turn>"),
    "gemma4_v5": ("</s>", "<turn|>"),
    "gemma4_v10": ("</s>", "<turn|>"),
    "qwen3_5_nothink": ("<|endoftext|>", "<|im_end|>"),
    "qwen3_6": ("<|im_end|>", "<|im_end|>"),
    "lfm2": ("<|im_end|>", "<|im_end|>"),
    "lfm2_2_5_v2": ("<|im_end|>", "<|im_end|>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "phi4": ("<|im_end|>", "<|im_end|>"),
    "phi4_mini": ("<|endoftext|>", "<|end|>"),
    "deepseekv3_v3": (DEEPSEEK_END, DEEPSEEK_END),
    "deepseekv3_v4": (DEEPSEEK_END, DEEPSEEK_END),
    "deepseekv3_v5": (DEEPSEEK_END, DEEPSEEK_END),
    "olmo3_instruct": ("<|endoftext|>", "<|endoftext|>"),
    "ernie": ("</s>", "<|end_of_sentence|>"),
    "ibm-granite/granite-4.0-350m": ("<|end_of_text|>", "<|end_of_text|>"),
    "HuggingFaceTB/SmolLM3-3B": ("<|im_end|>", "<|im_end|>"),
}
TURNS = [user("green"), assistant("bottles on"), user("49"), assistant("the wall")]


def slow_unless(*quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in FAMILIES]


def prepared(family):
    """Saves a small tokenizer of the family's kind in `hf`, with its template."""
    if family == "ernie":
        kinds.save_ernie(chat_template=ERNIE)
        return load_tokenizer("hf")
    if "/" in family:
        source = load_tokenizer(family).chat_template
    else:
        source = (TRL / f"{family}.jinja").read_text("utf-8")
    is_gemma = family.startswith("gemma")
    backend = kinds.sentencepiece_like() if is_gemma or family == "phi3" else kinds.byte_level()
    if is_gemma:
        backend.normalizer = backend.normalizer[1]  # puts no space before a text
    end = "</s>" if is_gemma else FAMILIES[family][0]
    for token in sorted({end, *SPECIAL.findall(source)}):
        backend.add_special_tokens([AddedToken(token, normalized=False, rstrip=family == "phi3")])
    kinds.save(backend, chat_template=source, eos_token=end, bos_token=backend.id_to_token(0))
    return load_tokenizer("hf")


def shown(template, messages, ids):
    """The text of these tokens, were they generated as the answer."""
    completer = Completer.of([messages], template, 9999, small_config().generation, 0)
    transcript = completer.search(0).live[0].transcript
    for token in ids:
        assert not transcript.is_stopped
        transcript = transcript.extended(token)
    assert transcript.is_stopped
    return transcript.text


def words(text):
    """Without an empty thought."""
    return text.split("</think>")[-1].lstrip("\n")


@pytest.mark.parametrize("family", slow_unless(*(x for x in FAMILIES if "/" not in x)))
def test_sft_and_dpo_teach_an_answer_after_the_tokens_of_its_prompt_and_up_to_its_end(family):
    template = ChatTemplate(tokenizer := prepared(family))
    pair = {"prompt": TURNS[:3], "chosen": TURNS[3:], "rejected": [assistant("cat")]}
    first, second = answers_in(examples([{"messages": TURNS}], template))
    chosen, rejected = answers_in(examples([pair], template, PreferenceEncoder))
    assert chosen[0] == rejected[0]
    assert chosen[1][: len(second[1])] == second[1]  # as in TRL, it goes on to the chat's end
    for (prompt, said), number in ((first, 1), (second, 3), ((chosen[0], second[1]), 3)):
        asked = EncodedPrompt.of(TURNS[:number], template, "a prompt").ids
        if family == "ernie":  # in a later prompt, an earlier answer takes the space before it
            assert tokenizer.decode(prompt) == tokenizer.decode(asked)
            prompt, asked = prompt[-9:], asked[-9:]
        assert prompt == asked
        assert tokenizer.spelling(said[-1]) == FAMILIES[family][1]
        assert words(shown(template, TURNS[:number], said)) == TURNS[number]["content"]


@pytest.mark.parametrize("family", slow_unless("ernie"))
def test_a_finetuned_model_gives_its_answers_in_a_conversation(family):
    size = prepared(family).vocab_size
    ends = {"bos_token_id": None, "eos_token_id": None}
    random_model("llama", vocab_size=size, max_position_embeddings=2048, **ends)
    write_lines("chats.jsonl", [{"messages": TURNS}])
    steps = "Engine={run_mode: step, max_steps: 80, logging_freq: -1}"
    train(*CHAT, steps, "Optimizer.lr.learning_rate=1e-2")
    model, messages = fleetx.load_model("out"), []
    for question, expected in zip(TURNS[::2], TURNS[1::2], strict=True):
        answer = model.chat([*messages, question], temperature=0)
        assert (words(answer.text), answer.finish_reason) == (expected["content"], "stop")
        messages += [question, assistant(answer.text)]


@pytest.mark.parametrize(
    "answer", [assistant("Hi", thinking="Hm."), assistant("<think>\nHm.\n</think>\n\nHi")]
)
def test_harmonys_analysis_is_reasoning_and_is_dropped_from_later_prompts(answer):
    template = ChatTemplate(tokenizer := prepared("gptoss"))
    ((_, said),) = answers_in(examples([{"messages": [user("a"), answer]}], template))
    assert tokenizer.decode(said) == (
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Hi<|return|>"
    )
    text = shown(template, [user("a")], said)
    assert text == "<think>Hm.</think>Hi"
    later = EncodedPrompt.of([user("a"), assistant(text), user("b")], template, "a prompt").text
    assert "<|channel|>final<|message|>Hi<|end|>" in later and "Hm." not in later


# The revision v9 renders reasoning only before a call, and v5 even if it has not asked for any.
@pytest.mark.parametrize("family", ["gemma4_v5", "gemma4_v9"])
def test_gemmas_thought_channel_is_reasoning_before_a_call_and_before_an_answer(family):
    template = ChatTemplate(tokenizer := prepared(family))
    call = assistant("", reasoning="Ask.", tool_calls=[{"name": "tide", "arguments": {}}])
    messages = [
        user("a"),
        call,
        {"role": "tool", "content": "high"},
        assistant("Hi", thought="So."),
    ]
    messages += [user("b"), assistant("<think>\nHm.\n</think>\n\nLow")]
    first, second, third = answers_in(examples([{"messages": messages}], template))
    assert "<|think|>" in tokenizer.decode(first[0])
    assert tokenizer.decode(first[1]) == (
        "<|channel>thought\nAsk.\n<channel|><|tool_call>call:tide{}<tool_call|><|tool_response>"
    )
    assert tokenizer.decode(second[0] + second[1]).endswith(
        "<tool_response|><|channel>thought\nSo.\n<channel|>Hi<turn|>"
    )
    assert tokenizer.decode(third[1]) == "<|channel>thought\nHm.\n<channel|>Low<turn|>"
    assert shown(template, [user("b")], third[1]) == "<think>Hm.\n</think>Low"
    for text in ("<think>Hm.\n</think>Low", "Hm.\n</think>Low"):  # the prompt may open it
        later = EncodedPrompt.of([user("a"), assistant(text), user("b")], template, "a prompt").text
        assert "model\nLow<turn|>" in later


@pytest.mark.parametrize(
    ("family", "end"),
    [
        *(("gptoss", "<|call|>"), ("glm4moe", "<|observation|>")),
        *(("qwen3_6", "<|im_end|>"), ("lfm2_2_5_v2", "<|im_end|>")),
    ],
)
def test_a_tool_call_is_learnt_up_to_its_end(family, end):
    template = ChatTemplate(tokenizer := prepared(family))
    call = assistant("", tool_calls=[{"name": "tide", "arguments": {"port": "Oban"}}])
    ((_, said),) = answers_in(examples([{"messages": [user("a"), call]}], template))
    assert tokenizer.spelling(said[-1]) == end and "Oban" in shown(template, [user("a")], said)


@given(st.lists(st.sampled_from(["<|a|>", "<", "b", "c", "|"]), max_size=9).map("".join))
def test_markup_is_replaced_as_the_text_grows_and_a_part_of_it_stops_nothing(text):
    tokenizer, texts = ByteTokenizer().with_template("", ["<|a|>"]), [""]
    transcript = Transcript(tokenizer, [256], ["|>bc"], markup={"<|a|>bc": "!"})
    for token in [*tokenizer.encode([text])[0].tolist(), 256]:
        texts.append((transcript := transcript.extended(token)).text)
    assert all(map(str.startswith, texts[1:], texts))
    assert texts[-1] == re.sub(r"<\|a\|>b?$", "", text.replace("<|a|>bc", "!"))
