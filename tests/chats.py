"""Small chats and preferences, and a random model with a chat template."""

from fleetx.config.data_section import DatasetConfig
from fleetx.data.finetuning.sft import SftEncoder
from fleetx.data.readers.chats import Row
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from tests import tokenizer_kinds as kinds
from tests.finetuning import BASE, write_lines

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = "<|endoftext|>"
# Keeps only what follows the reasoning, and prompts with its start
FORGETS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:<think>\n{% endif %}"
)
PLAIN = ChatTemplate(ByteTokenizer())
CHAT = [*BASE, "Data.Train.dataset={name: InstructionDataset, input_dir: chats.jsonl}"]
DPO = [*BASE, "Data.Train.dataset={name: PreferenceDataset, input_dir: pairs.jsonl}"]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "é <b>", "a": 1}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


TURNS = [user("Tide in Oban?"), assistant("High.\n"), user(" é 你"), assistant("Low  ")]
CHATS = [
    {"messages": [user(f"{n} green"), assistant("bottles" * (n % 2 + 1))] * (n % 3 // 2 + 1)}
    for n in range(20)
]
PAIRS = [
    {"prompt": [user(f"{n} green")], "chosen": [assistant("on the wall" * (n % 2 + 1))]}
    | {"rejected": [assistant(f"{n * n}")]}
    for n in range(20)
]
PLAIN_PAIRS = [
    {"prompt": f"{n} green", "chosen": " bottles" * (n % 2 + 1), "rejected": f" on {n}"}
    for n in range(20)
]


def prepare_chats(kind="llama", template=CHATML, **options):
    """Returns the model that the folder `hf` holds."""
    write_lines("chats.jsonl", CHATS)
    write_lines("pairs.jsonl", PAIRS)
    backend = kinds.byte_level()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"] * (template == CHATML))
    settings = {"chat_template": template, "pad_token": "<|endoftext|>"} if template else {}
    return kinds.model_with(backend, kind, settings, **{"max_position_embeddings": 128} | options)


def examples(rows, template=PLAIN, kind=SftEncoder, length=99999, **keys):
    encoder = kind("rows", DatasetConfig(**keys), template, length)
    rows = (Row(f"row {number}", row) for number, row in enumerate(rows, 1))
    return [example for sample in encoder.samples(rows) for example in sample]


def with_template(source, *special):
    return ChatTemplate(ByteTokenizer().with_template(source, special))


def marked(row, template=PLAIN, kind=SftEncoder, **keys):
    """Each example's text, with its targets in brackets."""
    texts = []
    for example in examples([row], template, kind, **keys):
        tokens, text = [*example.tokens, example.targets[-1]], ""
        for place, token in enumerate(tokens):
            piece = template.tokenizer.bytes_of(int(token)).decode("latin-1")
            text += f"[{piece}]" if place - 1 in example.scored else piece
        texts.append(text.replace("][", "").encode("latin-1").decode())
    return texts
