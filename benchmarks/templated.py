"""Rows filled in from templates, as catalogues, tickets and logs are, with questions about them.

Stored rows are a poor guide to such questions, so these sets test whether recall holds for all.
"""

import json
import random
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from string import Formatter
from typing import NamedTuple

import numpy as np

from benchmarks.harness import QUERIES
from hei_store.local_model import LocalModel

_WORDS = {
    "item": "kettle, backpack, desk lamp, raincoat, skillet, keyboard, tent, armchair, helmet, "
    "blender, doormat, suitcase, headphones, drill, duvet, stroller, watch, ladder, guitar, vase",
    "brand": "Norvik, Alder, Kestrel, Bramble, Oduya, Tenzo, Marlow, Quill, Sable, Verano, Ibex",
    "colour": "red, navy, olive, black, white, mustard, grey, teal, pink, brown",
    "material": "steel, oak, cotton, nylon, glass, bamboo, leather, aluminium",
    "size": "small, medium, large, compact, extra large",
    "perk": "free returns, a two-year warranty, next-day delivery, gift wrapping, a spare set",
    "trouble": "arrived broken, never arrived, was charged twice, is the wrong colour, "
    "is missing a part, stopped working, smells of smoke, was left in the rain",
    "wish": "a refund, a replacement, a call back, a voucher, a repair",
    "city": "Lyon, Osaka, Lima, Perth, Turin, Nairobi, Leeds, Denver, Porto, Riga, Busan, Cusco",
    "service": "checkout, search, billing, mailer, gateway, inventory, login, reports, images",
    "level": "INFO, WARN, ERROR, DEBUG",
    "user": "admin, deploy, guest, backup, analyst, support",
    "table": "orders, users, invoices, sessions, products, refunds",
}


class Templates(NamedTuple):
    rows: int
    row: tuple[str, ...]
    question: tuple[str, ...]


SETS = {
    "listings": Templates(
        40_000,
        ("{brand} {item}, {size}, in {colour} {material}. Now ${n}, with {perk}. Item code {n}.",),
        (
            "{colour} {item}",
            "cheap {material} {item}",
            "Do you sell anything by {brand}?",
            "something {size} under ${n}",
            "{item} with {perk}",
        ),
    ),
    "tickets": Templates(
        4200,
        ("Ticket {n}: a customer in {city} says their {item} {trouble}, and wants {wish}.",),
        (
            "Whose {item} {trouble}?",
            "complaints from {city}",
            "Who asked for {wish} for a {colour} {item}?",
            "My order {trouble}",
        ),
    ),
    "logs": Templates(
        80_000,
        (
            "{level} {service}-{n}: request {n} timed out after {n} ms in {city}",
            "{level} {service}-{n}: user {user} signed in from {city}, session {n}",
            "{level} {service}-{n}: slow query on {table} took {n} ms and read {n} rows",
            "{level} {service}-{n}: disk at {n} GB, rotating the logs of {user}",
            "{level} {service}-{n}: cannot lock {table}, retry {n} by {user}",
            "{level} {service}-{n}: order {n} for a {item} was sent to {city}",
        ),
        (
            "Why is {service} slow?",
            "{user} activity in {city}",
            "database errors on {table}",
            "Is {service} running out of space?",
            "What happened to number {n}?",
        ),
    ),
}


def texts(name: str) -> list[str]:
    """The set's questions, then its rows."""
    rng, (rows, row, question) = random.Random(name), SETS[name]
    words = {slot: options.split(", ") for slot, options in _WORDS.items()}
    words["n"] = [str(n) for n in range(10, 1000)]

    def fill(template: str) -> str:
        parts = Formatter().parse(template)
        return "".join(text + (rng.choice(words[slot]) if slot else "") for text, slot, *_ in parts)

    return [*map(fill, islice(cycle(question), QUERIES)), *map(fill, rng.choices(row, k=rows))]


def embed_missing(folder: Path, names: Iterable[str] = SETS) -> None:
    """Add to a folder of sets those of ours that it lacks, embedded by the default model."""
    model = LocalModel()
    for name in names:
        if not (folder / f"{name}.npy").exists():
            (folder / f"{name}.json").write_text(json.dumps(written := texts(name)))
            np.save(folder / f"{name}.npy", model.embed_passages(written))
