import hashlib

from hallucination_lens.utils.hashing import compute_digest


def test_digest_is_sha256_of_canonical_json():
    assert (
        compute_digest("é", {"b": 1, "a": None})
        == hashlib.sha256(b'["\\u00e9",{"a":null,"b":1}]').hexdigest()[:16]
    )
    assert compute_digest("ab", "c") != compute_digest("a", "bc")
