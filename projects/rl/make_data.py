"""Writes made-up messages from a shop's customers, each with one order number among others."""

import json
import random
import sys
from pathlib import Path

SYSTEM = {"role": "system", "content": "You help a shop."}
QUESTION = "Reply with the order number only."
ORDERS = [
    "Order {} has not arrived.",
    "I want to cancel order {}.",
    "A cup in order {} was broken.",
    "Please send order {} again.",
    "My order is {}.",
    "Can I change order {}?",
]
OTHERS = [
    "My postcode is {}.",
    "Call me at extension {}.",
    "I am customer {}.",
    "I used the voucher {}.",
    "My card ends in {}.",
    "Invoice {} is paid.",
]
COUNTS = {"train": 500, "validation": 100, "test": 200}


def row(chance: random.Random) -> dict[str, object]:
    numbers = chance.sample(range(1000, 10000), 3)
    forms = [chance.choice(ORDERS), *chance.sample(OTHERS, 2)]
    sentences = [form.format(number) for form, number in zip(forms, numbers, strict=True)]
    chance.shuffle(sentences)
    message = {"role": "user", "content": f"{' '.join(sentences)}\n{QUESTION}"}
    return {"prompt": [SYSTEM, message], "answer": str(numbers[0])}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for split, count in COUNTS.items():
        lines = (json.dumps(row(chance)) + "\n" for _ in range(count))
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
