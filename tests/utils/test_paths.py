from hallucination_lens.utils.paths import get_cache_directory, get_data_directory


def test_cache_and_data_directories_are_resolved(monkeypatch, tmp_path):
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path))
    assert get_cache_directory() == tmp_path
    monkeypatch.delenv("HALLUCINATION_LENS_CACHE")
    assert "hallucination-lens" in get_cache_directory().parts
    assert (get_data_directory() / "templates.csv").is_file()
