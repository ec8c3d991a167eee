"""Random operations, on our store and on LangGraph's `InMemoryStore`."""

import random

import pytest
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from hei_store.adapters.langgraph import HEIStore
from tests.langchain.models import Model

LABELS = "u", "1", "10", "u 1", "u-", "%", "_", "é", "'"
KEYS = "a", "b", "", ".a", "a..b", "a 0", "\0"
LONG = "x" * 70
NUMBERS = 0, 1, 2.5, True, -3, "2", "10"
VALUES = *NUMBERS, None, "a", "é", '"', LONG, LONG + "y", [], ["a"], ["a", 1], ["a"] * 20, [LONG]
VALUES += {}, {"x": 1}, {"x": "a", "y": [1]}, [{"x": 1}], [{"x": 2, "y": 1}], [["a"]]
FIELDS = "kind", "a.b", "a", "$id", "wide", "version", "namespace 1"
EVERYTHING = 1000


class Twins:
    def __init__(self, seed, ours, oracle):
        self.random, self.ours, self.oracle = random.Random(seed), ours, oracle
        self.pick, self.texts = self.random.choice, (f"text {n}" for n in range(10**6))

    def namespace(self, least=1, labels=LABELS):
        depth = self.random.randint(least, 3)
        return tuple(self.pick(labels[: self.pick([2, 3, 99])]) for _ in range(depth))

    def value(self):
        value = {field: self.pick(VALUES) for field in FIELDS if self.random.random() < 0.6}
        value |= {"n": self.pick(NUMBERS), "text": next(self.texts)}
        value["notes"] = [{"text": next(self.texts)} for _ in range(self.pick([0, 1, 3]))]
        return value | dict.fromkeys(map(str, range(self.pick([0, 0, 0, 130]))), 0)

    def filter(self):
        wanted = {}
        for _ in range(self.pick([0, 1, 1, 1, 2])):
            value, bound = self.pick(VALUES), self.pick(["$gt", "$gte", "$lt", "$lte"])
            tests = value, value, {"$eq": value}, {"$ne": value}, {"x": {"$ne": value}}
            wanted |= self.pick(
                [{self.pick(FIELDS): test} for test in tests] + [{"n": {bound: self.pick(NUMBERS)}}]
            )
        return wanted

    def write(self):
        ops = [
            PutOp(
                self.namespace(),
                self.pick(KEYS),
                self.value() if self.random.random() < 0.8 else None,
                self.pick([None, None, False, ["notes[*].text"], ["text", "absent"]]),
            )
            for _ in range(self.pick([1, 4]))
        ]
        self.ours.batch(ops)
        # The oracle would keep the vectors of the fields that a put no longer embeds.
        self.oracle.batch([op._replace(value=None) for op in ops])
        self.oracle.batch(ops)

    def get(self):
        address = self.namespace(), self.pick(KEYS)
        ours, theirs = self.ours.get(*address), self.oracle.get(*address)
        assert (ours and plain([ours])) == (theirs and plain([theirs]))

    def search(self):
        prefix = self.namespace(0)[: self.pick([0, 1, 3])]
        options = {"filter": self.filter(), "query": self.pick([None, next(self.texts)])}
        ours = self.ours.search(prefix, limit=EVERYTHING, **options)
        theirs = self.oracle.search(prefix, limit=EVERYTHING, **options)
        ranked = sum(item.score is not None for item in theirs)
        assert [item.score for item in ours] == pytest.approx([i.score for i in theirs], abs=1e-5)
        assert plain(ours[:ranked]) == plain(theirs[:ranked])
        assert sorted(plain(ours[ranked:])) == sorted(plain(theirs[ranked:]))
        offset, limit = self.pick([0, 1, 5, ranked]), self.pick([0, 1, 3, 10])
        page = self.ours.search(prefix, offset=offset, limit=limit, **options)
        assert page == ours[offset : offset + limit]

    def list_namespaces(self):
        # The oracle also lists the namespaces that are empty, or were only ever read.
        occupied = InMemoryStore()
        for item in self.oracle.search((), limit=EVERYTHING):
            occupied.put(item.namespace, item.key, {})
        options = {
            "prefix": self.namespace(0, ("*", *LABELS))[:2],
            "suffix": self.namespace(0, ("*", *LABELS))[: self.pick([0, 0, 2])],
            "max_depth": self.pick([None, None, 0, 1, 2]),
            "offset": self.pick([0, 0, 2]),
            "limit": self.pick([3, 100]),
        }
        assert self.ours.list_namespaces(**options) == occupied.list_namespaces(**options)


def plain(items):
    return [(item.namespace, item.key, item.value) for item in items]


@pytest.mark.parametrize("fields", [None, ["$"], ["text", "notes[*].text"]], ids=str)
def test_random_operations_agree_with_the_oracle(fields):
    index = fields and {"embed": Model(), "dims": 8, "fields": fields}
    with HEIStore(index=index) as store:
        twins = Twins(str(fields), store, InMemoryStore(index=index))
        steps = twins.write, twins.get, twins.search, twins.search, twins.list_namespaces
        for _ in range(600):
            twins.pick(steps)()
