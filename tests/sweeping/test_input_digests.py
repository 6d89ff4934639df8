"""A sweep notices a change to any file that its jobs read."""

from llm.sweeping.input_digests import _data_files


def test_a_folder_of_documents_counts_every_page(tmp_path):
    pages = [tmp_path / "README.md", tmp_path / "a/b/c/page.md"]
    for page in pages:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text("Text.")
    (tmp_path / "sweep.json").write_text('{"variants": {}}')
    assert list(_data_files("dataset_name_or_path", tmp_path)) == pages
