"""The generated answers match answers computed independently from the prompt text."""

import re

from benchmarks.arithmetic_prompts import generate_problems

SOLVERS_BY_PHRASE = {
    "gives away": lambda box_count, items_per_box, removed_count: (
        box_count * items_per_box - removed_count
    ),
    "as change": lambda count, price, payment: payment - count * price,
    "equally among": lambda item_count, added_count, bag_count: (
        (item_count + added_count) / bag_count
    ),
    "together": lambda item_count, multiplier, difference: (
        item_count * (multiplier + 2) - difference
    ),
}


def test_each_answer_equals_the_solution_of_its_question():
    for problem in generate_problems(400, seed=1):
        [solve] = [
            solve for phrase, solve in SOLVERS_BY_PHRASE.items() if phrase in problem["prompt"]
        ]
        assert solve(*map(int, re.findall(r"\d+", problem["prompt"]))) == problem["answer"] > 0


def test_problems_are_determined_by_the_seed():
    assert (
        list(generate_problems(8, 0))
        == list(generate_problems(20, 0))[:8]
        != list(generate_problems(8, 1))
    )
