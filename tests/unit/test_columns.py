"""Documents come back from a table exactly as they went in."""

import json

from hypothesis import given
from hypothesis import strategies as st

from trainstack.common.columns import Columns

LEAVES = st.sampled_from([None, True, 1, 1.0, 0, False, "1", "", 2**70, "é\n"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab0"), inner)
)


@given(st.dictionaries(st.text(max_size=2), st.fixed_dictionaries({"b": VALUES}, optional={"a": VALUES})))
def test_documents_keep_their_values_their_types_and_their_order(documents):
    assert json.dumps(Columns.load(Columns.of(documents).dump()).documents()) == json.dumps(documents)


def test_a_long_table_is_compressed():
    documents = {f"n={n}": {"args": ["--name", f"naïve {n}"]} for n in range(1000)}
    table = Columns.of(documents)
    assert table.documents() == documents and len(table.rows) < 10_000 and table.summary.startswith("1000 points")


def test_what_the_documents_share_is_stored_once():
    table = Columns.of({f"n={n}": {"script": "long text", "args": ["--n", n]} for n in range(3)})
    assert (table.shared, table.rows) == (
        '{"script":"long text","args":["--n",null]}',
        '{"n=0":[0],"n=1":[1],"n=2":[2]}',
    )
