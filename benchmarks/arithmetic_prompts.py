"""Prints arithmetic word problems with their answers, for `counterpoint eval --chat --prompts`.

python -m benchmarks.arithmetic_prompts --count 200 --seed 0 > problems.jsonl
"""

import argparse
import json
from collections.abc import Iterator
from itertools import cycle, islice
from random import Random

NAMES = ("Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun")
ITEMS = ("apples", "stamps", "marbles", "pencils", "candles", "buttons", "postcards", "shells")
INSTRUCTION = "Work it out briefly, and end your reply with the final number."


def _create_boxes_problem(rng: Random, name: str, items: str) -> tuple[str, int]:
    box_count = rng.randint(3, 9)
    items_per_box = rng.randint(4, 15)
    removed_count = rng.randint(2, 11)
    question = (
        f"{name} has {box_count} boxes with {items_per_box} {items} in each, and gives away "
        f"{removed_count} {items}. How many {items} are left?"
    )
    return question, box_count * items_per_box - removed_count


def _create_purchase_problem(rng: Random, name: str, items: str) -> tuple[str, int]:
    item_count = rng.randint(2, 8)
    price = rng.randint(2, 6)
    payment = rng.choice((50, 60, 100))
    question = (
        f"{name} buys {item_count} {items} at {price} dollars each, and pays {payment} dollars. "
        "How many dollars come back as change?"
    )
    return question, payment - item_count * price


def _create_division_problem(rng: Random, name: str, items: str) -> tuple[str, int]:
    bag_count = rng.randint(3, 8)
    items_per_bag = rng.randint(4, 14)
    total_count = bag_count * items_per_bag
    added_count = rng.randint(2, total_count - 2)
    question = (
        f"{name} has {total_count - added_count} {items} and finds {added_count} more, then shares "
        f"them all equally among {bag_count} bags. How many {items} are in each bag?"
    )
    return question, items_per_bag


def _create_sum_problem(rng: Random, name: str, items: str) -> tuple[str, int]:
    item_count = rng.randint(6, 20)
    multiplier = rng.randint(2, 5)
    difference = rng.randint(2, 5)
    question = (
        f"{name} has {item_count} {items}. A friend has {multiplier} times as many, and a cousin "
        f"has {difference} fewer than {name}. How many {items} do the three have together?"
    )
    return question, item_count + item_count * multiplier + item_count - difference


_PROBLEM_FACTORIES = (
    _create_boxes_problem,
    _create_purchase_problem,
    _create_division_problem,
    _create_sum_problem,
)


def generate_problems(count: int, seed: int) -> Iterator[dict[str, str | int]]:
    """Cycle through the problem types. For one `seed`, a larger `count` only appends problems."""
    rng = Random(seed)
    for create_problem in islice(cycle(_PROBLEM_FACTORIES), count):
        question, answer = create_problem(rng, rng.choice(NAMES), rng.choice(ITEMS))
        yield {"prompt": f"{question} {INSTRUCTION}", "answer": answer}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.arithmetic_prompts", description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for problem in generate_problems(max(args.count, 0), args.seed):
        print(json.dumps(problem))


if __name__ == "__main__":
    main()
