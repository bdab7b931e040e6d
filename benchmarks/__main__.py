"""Races fleetx against its peers, and prints the median round, memory and share of the limit."""

import argparse
import logging
import sys

from benchmarks.races import RACES, MissingDataError, Race
from benchmarks.report import gibibytes, hardware, number, print_table
from benchmarks.turns import take_turns

COLUMNS = ["Work", "fleetx", "Peer", "Speed", "Peak GiB", "Memory", "Of the limit"]


def run(race: Race, rounds: int | None) -> list[str]:
    limits = race.limit.contestants() if race.limit else []
    results = take_turns([race.own, *race.peers, *limits], rounds or race.rounds)
    own = results[race.own.name]
    for contestant in (race.own, *race.peers):
        result = results[contestant.name]
        figures = [race.figure(rate) for rate in result.rates]
        print(
            f"  {contestant.name}: {number(race.figure(result.rate))} {race.unit} "
            f"({number(min(figures))} to {number(max(figures))}), {gibibytes(result)} GiB",
            file=sys.stderr,
        )
        if result.answer != own.answer:
            sys.exit(f"{contestant.name} gave {result.answer}, but fleetx {own.answer}")
    name = max((peer.name for peer in race.peers), key=lambda name: results[name].ratio_to(own))
    peer, share = results[name], ""
    if race.limit:
        limit = max((results[one.name] for one in limits), key=lambda result: result.rate)
        share = (
            f"{own.ratio_to(limit) * race.cost:.0%} of {number(limit.rate / 1e9)} {race.limit.unit}"
        )
    own_rate, peer_rate = own.median_round(peer)
    return [
        race.title,
        f"{number(race.figure(own_rate))} {race.unit}",
        f"{name}, {number(race.figure(peer_rate))}",
        f"{own_rate / peer_rate:.2f}x",
        f"{gibibytes(own)} / {gibibytes(peer)}",
        f"{own.peak_bytes / peer.peak_bytes:.2f}x",
        share,
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=RACES,
        default=list(RACES),
        metavar="RACE",
        help=", ".join(RACES),
    )
    parser.add_argument("--rounds", type=int, help="timed turns of each contestant")
    options, rows = parser.parse_args(), []
    logging.getLogger().setLevel(logging.WARNING)  # Paddle's import lets every library talk
    for name in options.only:
        try:
            race = RACES[name]()
        except MissingDataError as error:
            print(f"skipping {name}: {error}", file=sys.stderr)
            continue
        print(race.title, file=sys.stderr)
        rows.append(run(race, options.rounds))
    print(f"\n{hardware()}\n")
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
