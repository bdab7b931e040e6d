"""The programs with which a card says how to load its model."""

from fleetx.checkpoint.publishing.lineage import Ancestor
from fleetx.checkpoint.source import Pretrained
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.families import GPT2
from fleetx.spec.transformer import WORDS

_PATH = 'path = "."  # this folder, or its name on the hub'
_TOKENIZER = "tokenizer = AutoTokenizer.from_pretrained(path)"
_TEXT = 'inputs = tokenizer("Hello,", return_tensors="pt")'
_CHAT = """chat = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
_GENERATE = """output = model.generate(**inputs, max_new_tokens=20)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_CLASSIFY = "print(model(**inputs).logits)"

STATIC_GRAPH = """import fleetx

print(fleetx.infer(".", ["Hello,"])[0])  # in this folder"""


def for_transformers(model: Pretrained, tokenizer: Tokenizer | None) -> str:
    loader = _loader(model)
    lines = [_imports(loader, tokenizer), "", _PATH]
    return "\n".join([*lines, f"model = {loader}.from_pretrained(path)", *_use(model, tokenizer)])


def for_peft(model: Pretrained, tokenizer: Tokenizer | None, base: Ancestor | None) -> str:
    loader, options = _loader(model), ["base"]
    options += [f'revision="{base.revision}"'] if base and base.revision else []
    options += [f"num_labels={model.classes}"] if model.classes else []
    lines = ["from peft import PeftModel", _imports(loader, tokenizer), "", _PATH]
    lines += [f'base = "{base.name}"' if base else 'base = "../base"  # where you keep the base']
    lines += [f"model = {loader}.from_pretrained({', '.join(options)})"]
    if WORDS in model.own_adapter().replaced:
        lines += [f"model.resize_token_embeddings({model.spec.vocab_size})"]
    return "\n".join(
        [*lines, "model = PeftModel.from_pretrained(model, path)", *_use(model, tokenizer)]
    )


def for_paddlenlp(model: Pretrained, tokenizer: Tokenizer | None) -> str:
    family = model.spec.family
    loader = family.classifier_class if model.classes else family.language_model_class
    classes = {"model": loader}
    if family is GPT2:
        classes = {"model": f"GPTFor{'SequenceClassification' if model.classes else 'CausalLM'}"}
    classes |= {"tokenizer": "AutoTokenizer"} if tokenizer else {}
    lines = [f"from paddlenlp.transformers import {', '.join(classes.values())}", ""]
    lines += [f'{name} = {own}.from_pretrained("./")' for name, own in classes.items()]
    return "\n".join(lines)


def _loader(model: Pretrained) -> str:
    if model.classes:
        return "AutoModelForSequenceClassification"
    return "AutoModelForImageTextToText" if model.towers else "AutoModelForCausalLM"


def _imports(loader: str, tokenizer: Tokenizer | None) -> str:
    return f"from transformers import {loader}{', AutoTokenizer' if tokenizer else ''}"


def _use(model: Pretrained, tokenizer: Tokenizer | None) -> list[str]:
    if not tokenizer:
        return []
    if model.classes:
        return [_TOKENIZER, "", _TEXT, _CLASSIFY]
    return [_TOKENIZER, "", _CHAT if tokenizer.chat_template else _TEXT, _GENERATE]
