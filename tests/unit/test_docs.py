import re

import pytest

from rlcli.config.keys import all_keys
from scripts.write_config_reference import PAGE, current_page
from tests.support.runs import ROOT


def test_the_config_reference_is_current():
    assert PAGE.read_text() == current_page(), "run scripts/write_config_reference.py"


def test_every_key_but_a_section_has_a_description():
    keys = dict(all_keys())
    sections = {key.rpartition(".")[0] for key in keys}
    assert [key for key, field in keys.items() if not field.description and key not in sections] == []


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
