import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from qrefit._mismatch.layers import Layer, frontier


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1, max_size=7))
def test_the_frontier_holds_the_smallest_set_for_every_gain(rows):
    layers = [Layer(str(n), k3, size * 1000) for n, (k3, size) in enumerate(rows)]

    def totals(chosen):
        return sum(layer.k3 for layer in chosen), sum(layer.extra_bytes for layer in chosen)

    found = frontier(layers)
    assert found[0] == [] and found[-1] == layers
    points = list(map(totals, found))
    for count in range(len(layers) + 1):
        for gain, size in map(totals, itertools.combinations(layers, count)):
            assert next(cost for best, cost in points if best >= gain) <= size
