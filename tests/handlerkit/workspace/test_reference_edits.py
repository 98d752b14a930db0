from handlerkit.cli import main
from support import write_files
from support.serving import PARROT


def test_docs_replaces_a_stale_page_but_not_one_that_was_edited(tmp_path, capsys):
    folder = write_files(tmp_path / "parrot", PARROT)
    page = folder / "ENDPOINT.md"
    assert main(["docs", str(folder)]) == 0
    write_files(folder, {"handler.py": PARROT["handler.py"].replace("How often.", "How many times.")})
    assert main(["docs", str(folder)]) == 0
    assert "How many times." in page.read_text()

    page.write_text(page.read_text() + "\nAsk Ada before you change this.\n")

    assert main(["docs", str(folder)]) == 1
    assert "Ask Ada" in page.read_text()
    assert "has been edited" in capsys.readouterr().err
