"""Hypothesis strategies for damaged files."""

import json

from hypothesis import strategies as st

_ODD_VALUES = st.one_of(
    st.sampled_from([None, True, -1, 0, 10**30, 1e300, "", "\ud800", "0001-01-01T00:00:00+23:00", [], {}]),
    st.floats(),
    st.text(max_size=5),
)


def spliced(samples):
    """A sound file with a stretch of it replaced."""
    junk = st.binary(max_size=12) | st.text('0123456789eE.,;:/-+"{}[]\n Tnaif', max_size=12).map(str.encode)
    parts = st.tuples(st.sampled_from(samples), st.floats(0, 1), st.integers(0, 9), junk)
    return parts.map(lambda p: p[0][: (at := int(p[1] * len(p[0])))] + p[3] + p[0][at + p[2] :])


@st.composite
def misfilled(draw, samples):
    """Sound JSON with one value, at any depth, replaced or removed."""

    def places(node):
        keys = node.keys() if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        for key in keys:
            yield node, key
            yield from places(node[key])

    document = json.loads(draw(st.sampled_from(samples)))
    everywhere = list(places(document))
    node, key = everywhere[draw(st.integers(0, len(everywhere) - 1))]
    if draw(st.integers(0, 9)):
        node[key] = draw(_ODD_VALUES)
    else:
        del node[key]
    return json.dumps(document).encode()
