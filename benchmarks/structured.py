"""Answers that follow a JSON schema, through `fleetx serve` and OpenAI's own client."""

import argparse
import asyncio
import datetime
import time
from collections import Counter
from typing import Any, Literal

import openai
import pydantic

from benchmarks.report import hardware, number, print_table
from benchmarks.serving import GGUF_TYPES, Server, fleetx_command, started
from benchmarks.turns import Result

QUESTION = [{"role": "user", "content": "Invent a sailor and their voyages. Answer in JSON."}]
# Free answers to this are long too, without a bias or a penalty that would slow them down.
STORY = [{"role": "user", "content": "Tell a long story of a sailor and their many voyages."}]
NEW_TOKENS = 96


class Voyage(pydantic.BaseModel):
    port: str = pydantic.Field(max_length=30)
    day: datetime.date
    weather: Literal["calm", "fog", "storm"]


class Sailor(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(ge=14, le=99)
    luck: float = pydantic.Field(gt=0, lt=1)
    is_captain: bool
    nickname: str | None
    voyages: list[Voyage] = pydantic.Field(max_length=3)


class Crew(pydantic.BaseModel):
    sailors: list[Sailor] = pydantic.Field(min_length=9)  # so that no timed answer ends early


async def validity(server: Server, answers: int, clients: int = 8) -> None:
    """Asks until so many answers have ended by themselves."""
    counts: Counter[str] = Counter()
    seeds, wanted = iter(range(100 * answers)), iter(range(answers))

    async def outcome(client: openai.AsyncOpenAI, seed: int) -> str:
        try:
            reply = await client.chat.completions.parse(
                model="m",
                messages=QUESTION,
                response_format=Sailor,
                temperature=1.5,
                max_tokens=400,
                seed=seed,
            )
        except openai.LengthFinishReasonError:
            return "cut off"
        except pydantic.ValidationError as error:
            print(f"seed {seed}: {error}")
            return "invalid"
        return "parsed" if isinstance(reply.choices[0].message.parsed, Sailor) else "invalid"

    async def keep_asking(client: openai.AsyncOpenAI) -> None:
        for _ in wanted:
            while (found := await outcome(client, next(seeds))) == "cut off":
                counts[found] += 1
            counts[found] += 1

    async with server.client() as client:
        await asyncio.gather(*(keep_asking(client) for _ in range(clients)))
    print(f"parse() succeeded on {counts['parsed']} of {answers} answers that ended by themselves")
    print(f"{counts['cut off']} more were cut off after 400 tokens")


async def rate(server: Server, clients: int, seed: int, **request: Any) -> float:
    """New tokens per second, from the request to the reply, so with the schema's compilation."""

    async def ask(client: openai.AsyncOpenAI, seed: int) -> int:
        reply = await client.chat.completions.create(
            model="m", max_tokens=NEW_TOKENS, seed=seed, **request
        )
        return reply.usage.completion_tokens

    async with server.client() as client:
        start = time.perf_counter()
        tokens = await asyncio.gather(*(ask(client, seed * clients + n) for n in range(clients)))
        return sum(tokens) / (time.perf_counter() - start)


def speed(weight_type: str, rounds: int) -> list[list[str]]:
    strict = openai.pydantic_function_tool(Crew)["function"]["parameters"]  # as parse() sends it
    schema = {"name": "Crew", "schema": strict}
    response_format = {"type": "json_schema", "json_schema": schema}
    constrained = {"messages": QUESTION, "response_format": response_format}
    rows = []
    with started(fleetx_command(weight_type)) as server:
        for clients in (1, 8):
            own, free = Result(), Result()
            for seed in range(rounds + 1):
                own.rates.append(asyncio.run(rate(server, clients, seed, **constrained)))
                free.rates.append(asyncio.run(rate(server, clients, seed, messages=STORY)))
            del own.rates[0], free.rates[0]  # the warm-up
            rates = map(number, own.median_round(free))
            rows.append([weight_type, str(clients), *rates, f"{own.ratio_to(free):.2f}x"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.structured", description=__doc__)
    parser.add_argument("part", choices=["validity", "speed"])
    parser.add_argument("--answers", type=int, default=200, help="that must end by themselves")
    parser.add_argument("--rounds", type=int, default=7, help="of the timing")
    parser.add_argument("--types", nargs="+", default=[*GGUF_TYPES], help="of the timed weights")
    options = parser.parse_args()
    if options.part == "validity":
        with started(fleetx_command("float32")) as server:
            asyncio.run(validity(server, options.answers))
        return
    rows = [row for weight_type in options.types for row in speed(weight_type, options.rounds)]
    print(f"\n{hardware()}\n")
    print_table(["Weights", "Clients", "With a schema", "Free", "Speed"], rows)


if __name__ == "__main__":
    main()
