import numpy as np

from hallucination_lens.utils.files import decode_bytes, read_text


def test_valid_utf8_is_never_read_as_another_encoding(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(200):
        text = "".join(random.choice(list("abcéüñ°±€“—中文я😀ÃΩ\ufffd"), random.integers(1, 20)))
        (tmp_path / "q.txt").write_bytes(text.encode())
        assert read_text(tmp_path / "q.txt") == text


def test_decode_bytes_removes_the_bom_and_normalizes_line_ends():
    assert decode_bytes(b"\xef\xbb\xbfcaf\xc3\xa9\r\nb\rc") == "café\nb\nc"
